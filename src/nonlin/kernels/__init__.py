"""From a graph to running code: LLVM for the CPU, and plain torch operations for the rest."""
