import pytest

from nonlin.models import thresholds


@pytest.fixture
def any_size(monkeypatch):
    """Kernels run on all but the tiniest tensors."""
    for name in (
        "TRAINING",
        "INFERENCE",
        "DEFERRED",
        "DEFERRED_IN_INFERENCE",
        "DROPOUT",
        "LOSS",
        "CHANNEL_NORM",
    ):
        monkeypatch.setattr(thresholds, name, 128)
    for name in ("GPU_FACTOR", "WITHOUT_PRODUCTS"):
        monkeypatch.setattr(thresholds, name, 1)
