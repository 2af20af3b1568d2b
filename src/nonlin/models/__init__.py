"""Finding the activations in someone else's model, and giving them kernels."""

from nonlin.models import migration
from nonlin.models.acceleration import accelerate, restore
from nonlin.models.report import AccelerationReport
from nonlin.models.swap import SwapReport, swap

migration.register()

__all__ = ["AccelerationReport", "SwapReport", "accelerate", "restore", "swap"]
