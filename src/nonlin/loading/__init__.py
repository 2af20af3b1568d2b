"""Loading the model that a command names: from the hub, a folder or a factory function."""
