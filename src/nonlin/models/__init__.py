"""`accelerate`, `restore` and `swap`: changing the activations of an existing model."""

from nonlin.models import migration
from nonlin.models.acceleration import accelerate, restore
from nonlin.models.report import AccelerationReport
from nonlin.models.swap import SwapReport, swap
from nonlin.models.swap_loading import from_pretrained

migration.register()

__all__ = ["AccelerationReport", "SwapReport", "accelerate", "from_pretrained", "restore", "swap"]
