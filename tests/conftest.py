"""Settings and fixtures that every test folder shares."""

import importlib
import importlib.util
import sys
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import settings

# The first call of a formula compiles its kernel, which a deadline would mistake for a hang.
settings.register_profile("nonlin", derandomize=True, deadline=None, database=None)
settings.load_profile("nonlin")

TORCHVISION_MODULES = (
    "torchvision",
    "torchvision.datasets",
    "torchvision.models",
    "torchvision.models.feature_extraction",
    "torchvision.ops",
    "torchvision.ops.misc",
    "torchvision.transforms",
    "torchvision.transforms.functional",
)


@contextmanager
def stand_in_torchvision():
    """Let timm import, then leave no trace: transformers would take the stand-in for real."""
    sys.modules.update({name: MagicMock(name=name) for name in TORCHVISION_MODULES})
    # timm uses this one in isinstance checks, so it has to be a class.
    sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
    try:
        yield
    finally:
        for name in TORCHVISION_MODULES:
            del sys.modules[name]


@pytest.fixture(scope="session")
def timm():
    """The timm package. Its models need no torchvision, though its import asks for it."""
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm")
    with stand_in_torchvision():
        return importlib.import_module("timm")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
