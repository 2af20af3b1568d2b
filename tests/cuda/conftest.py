import pytest
import torch

from support.gpus import interpreted


@pytest.fixture(scope="module")
def through_triton():
    """On the GPU if that is the default device, and otherwise in the interpreter."""
    if torch.get_default_device().type == "cpu":
        with interpreted():
            yield
    else:
        yield
