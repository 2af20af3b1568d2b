"""The built-in pointwise activations, a file for each family. Importing one registers it."""

from nonlin.activations.catalogue import exponential, others, rectifiers, saturating, self_gated

__all__ = ["exponential", "others", "rectifiers", "saturating", "self_gated"]
