"""Checking and measuring a model before and after `accelerate`, for `nonlin accelerate`."""
