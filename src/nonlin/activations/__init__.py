"""The `Activation` class, the catalogue, and the gated units, norms, losses and dropout."""

from nonlin.activations import catalogue

__all__ = ["catalogue"]
