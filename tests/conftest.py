"""Settings and fixtures that every test folder shares."""

import importlib
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from nonlin.activations import losses
from nonlin.ops import uses_kernel
from nonlin.ops.loss import chunks

# The first call of a formula compiles its kernel, which a deadline would mistake for a hang.
settings.register_profile("nonlin", derandomize=True, deadline=None, database=None)
settings.load_profile("nonlin")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        help="The default device of every test: cpu, cuda, or interpreter, which sends CPU "
        "tensors through the GPU's kernels in Triton's interpreter.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: left out under any other --device")
    device = config.getoption("device")
    if device == "interpreter":
        from support import gpus

        stack = ExitStack()
        stack.enter_context(gpus.interpreted())
        # The interpreter's time goes by the block, so the usual ones would take it an hour.
        stack.enter_context(patch("nonlin.kernels.cuda.blocks.BLOCK_ELEMENTS", 2**14))
        config.add_cleanup(stack.close)
        torch.set_default_device("cpu")
    elif device != "cpu":
        # Otherwise everything would pass on the fallback.
        if not uses_kernel(torch.ones(1, device=device)):
            raise pytest.UsageError(f"nonlin has no kernels on {device}.")
        torch.set_default_device(device)
        # TF32 convolutions would magnify a difference in the last bit a thousand times.
        torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") != "cpu":
        left_out = [item for item in items if item.get_closest_marker("cpu_only")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("cpu_only")]


@pytest.fixture(scope="session")
def timm():
    return importlib.import_module("timm")


@pytest.fixture(scope="module")
def small_losses():
    """Losses of any size use the kernels, in small chunks, for the rest of the module."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(losses, "_FEWEST_LOGITS", 1)
        monkeypatch.setattr(losses, "_FEWEST_CLASSES", 1)
        monkeypatch.setattr(chunks, "_FEWEST_BYTES", 1)
        monkeypatch.setattr(chunks, "_FEWEST_TOKENS", {"cpu": 8, "cuda": 8})
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
