"""A model before and after `accelerate`, as `nonlin accelerate` checks and measures it."""
