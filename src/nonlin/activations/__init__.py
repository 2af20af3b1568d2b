"""The `Activation` object, and the catalogue with a file for each family."""

# Importing a family registers its activations.
from nonlin.activations import exponential, others, rectifiers, saturating, self_gated

__all__ = ["exponential", "others", "rectifiers", "saturating", "self_gated"]
