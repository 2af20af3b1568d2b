"""Running someone's model: loading it, inputs for it, and one step that leaves no trace on it."""
