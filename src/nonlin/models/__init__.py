"""Finding the activations in someone else's model, and giving them kernels."""

from nonlin.models.acceleration import accelerate, restore
from nonlin.models.report import AccelerationReport

__all__ = ["AccelerationReport", "accelerate", "restore"]
