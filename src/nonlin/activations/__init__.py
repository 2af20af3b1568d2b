"""The `Activation` object, and the catalogue with a file for each family."""

# The others build on these, and importing a family is what registers it.
from nonlin.activations import exponential, others, rectifiers, saturating, self_gated

__all__ = ["exponential", "others", "rectifiers", "saturating", "self_gated"]
