import pytest

from nonlin.models import thresholds


@pytest.fixture
def any_size(monkeypatch):
    """Kernels run on all but the tiniest tensors."""
    for name in ("TRAINING", "INFERENCE", "DEFERRED", "DEFERRED_IN_INFERENCE", "DROPOUT", "LOSS"):
        monkeypatch.setattr(thresholds, name, 128)
    monkeypatch.setattr(thresholds, "GPU_FACTOR", 1)
