import pytest
import torch

from nonlin.models import thresholds


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def any_size(monkeypatch):
    """Kernels run however small the tensors are."""
    for name in filter(str.isupper, vars(thresholds)):
        monkeypatch.setattr(thresholds, name, 1)
