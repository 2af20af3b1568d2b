"""Finding the activations in someone else's model, and giving them kernels."""

from nonlin.models.acceleration import accelerate, restore
from nonlin.models.report import AccelerationReport
from nonlin.models.swap import SwapReport, swap

__all__ = ["AccelerationReport", "SwapReport", "accelerate", "restore", "swap"]
