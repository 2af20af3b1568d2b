"""From a graph to running code: LLVM on the CPU, Triton on GPUs, or plain torch operations."""
