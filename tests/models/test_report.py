import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nonlin
from support.models import Functional, Gated, changed, module_of, why

pytestmark = pytest.mark.cpu_only


def network():
    parts = nn.GELU(), nn.LayerNorm(256), nn.BatchNorm1d(256), nn.ReLU(), nn.Flatten(), nn.Dropout()
    return nn.Sequential(nn.Linear(8, 256), *parts, nn.Linear(256, 2))


@pytest.mark.parametrize("inputs", [None, torch.ones(1024, 8)])
def test_what_gains_and_what_does_not(inputs):
    report = nonlin.accelerate(network(), inputs=inputs)
    assert changed(report).items() >= {"1": "gelu", "2": "layer_norm", "6": "dropout"}.items()
    if inputs is None:
        assert why(report).keys() == {"4"}
        assert changed(report)["3"] == "norm"
    else:
        assert why(report).keys() == {"3", "4"}
        assert "too small to gain" in why(report)["3"]
    assert report.has_run == (inputs is not None) == ("expected" not in str(report))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [(torch.ones(4, 8), "too small"), (torch.ones(1024, 8, dtype=torch.float64), "float64")],
)
def test_nothing_is_listed_as_changed_when_no_kernel_ran(inputs, cause):
    report = nonlin.accelerate(network().to(inputs.dtype), inputs=inputs)
    assert not report.changed and "No kernel ran" in str(report)
    assert cause in why(report)["1"]


def test_the_run_leaves_no_trace():
    model, state = network(), torch.get_rng_state()
    nonlin.accelerate(model, inputs=torch.ones(1024, 8))
    assert model[3].num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_without_inputs_none_of_the_models_state_changes():
    def counting(self, x):
        self.calls += 1
        return x * torch.sigmoid(x)

    nonlin.accelerate(module := module_of(counting, calls=0))
    assert module.calls == 0


def helper(x):
    return F.dropout(x, 0.1)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (Functional(0.1), True),
        (Gated(rate=0.1), True),
        (module_of(lambda self, x: helper(x)), True),
        (Functional(0.0), False),
        (Gated(), False),
    ],
)
def test_whether_the_random_stream_changes(model, changes):
    assert nonlin.accelerate(model).changes_random_stream == changes
    assert not nonlin.accelerate(model, dropout=False).changes_random_stream
