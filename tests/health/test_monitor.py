import copy
import io
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.health import HealthWarning
from nonlin.measure.memory import allocated
from nonlin.ops.guard import has_hooks
from support.models import module_of, rows, stack

pytestmark = pytest.mark.cpu_only


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 1))


def train(model, steps, batch=64, before_step=lambda step: None):
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        before_step(step)
        optimiser.zero_grad()
        model(torch.randn(batch, 8)).square().mean().backward()
        optimiser.step()


def test_training_is_the_same_to_the_bit():
    watched = network()
    plain = copy.deepcopy(watched)
    with nonlin.monitor(watched, every=2) as monitor:
        for model in (watched, plain):
            torch.manual_seed(1)
            train(model, 5)
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))
    assert (monitor.steps, monitor.report().verdict) == (5, "healthy")
    assert not any(map(has_hooks, watched.modules()))


def test_it_says_when_units_began_to_die():
    model = network()

    def kill(step):
        model[0].bias.data[: {12: 8, 27: 24}.get(step, 0)] = -10

    with (
        nonlin.monitor(model, every=5) as monitor,
        pytest.warns(HealthWarning, match="dead_units at layer 1 since step 15") as warned,
    ):
        train(model, 41, before_step=kill)
    assert len(warned) == 1
    assert [(each.kind, each.step) for each in monitor.findings] == [("dead_units", 15)]
    assert "by step 15" in str(monitor.report())


def test_scalars_reach_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    model = network()
    with SummaryWriter(tmp_path) as writer, nonlin.monitor(model, 3, writer.add_scalar) as monitor:
        train(model, 7)
        torch.save(copy.deepcopy(model), io.BytesIO())
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("gradient_norm/1")
    assert [event.step for event in events] == [0, 1, 2, 3, 6]
    assert events[-1].value == pytest.approx(monitor.report().layers[0].gradient_norm)


def test_small_batches_add_up_and_evaluation_is_no_step():
    model = network()
    with nonlin.monitor(model, every=1) as monitor:
        train(model, 3, batch=8)
        assert monitor.report().verdict == "not enough data"
        with torch.no_grad():
            model(torch.randn(99, 8))
        train(model, 1, batch=8)
    assert (monitor.steps, monitor.report().layers[0].samples) == (4, 32)


def test_an_exception_or_a_skipped_backward_does_no_harm():
    model = network()
    with nonlin.monitor(model, every=1) as monitor:
        with pytest.raises(RuntimeError):
            model(torch.randn(64, 9))
        assert not torch._C._len_torch_function_stack() and not has_hooks(model[1])
        model(torch.randn(64, 8))
        train(model, 1)
    assert monitor.report().layers[0].gradient_norm > 0


def test_an_accelerated_model_under_checkpointing_called_twice():
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = stack()

        def forward(self, x):
            return checkpoint(self.layers, x, use_reentrant=False)

    model, x = Checkpointed(), rows()
    nonlin.accelerate(model)
    for every in (1, 2):
        with nonlin.monitor(model, every) as monitor:
            for _ in range(2):
                (model(x).square().mean() + model(x).square().mean()).backward()
        assert all(layer.gradient_norm for layer in monitor.report().layers)


@pytest.mark.parametrize("inner", [True, False])
def test_a_compiled_model(inner):
    if inner and torch.__version__ < "2.12":
        pytest.skip("After the hook's graph break, this torch compiles none of a Sequential.")
    model = network()
    torch.compiler.reset()
    runs = []
    compiled = torch.compile(model, backend=lambda graph, _: lambda *x: runs.append(1) or graph(*x))
    with nonlin.monitor(model if inner else compiled, every=3) as monitor:
        train(compiled, 6)
    # All but the checked steps ran as one graph. Inside compiled code, two checks become one.
    assert len(runs) == (4 if inner else 2)
    (layer,) = monitor.report().layers
    assert (monitor.steps, layer.samples) == (6, 64) and layer.gradient_norm > 0


def test_the_figures_cover_all_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    start = [sys.executable, Path(__file__).with_name("ddp_worker.py"), tmp_path / "store"]
    with (
        subprocess.Popen([*start, "0"], env=environment, stdout=subprocess.PIPE) as first,
        subprocess.Popen([*start, "1"], env=environment, stdout=subprocess.PIPE) as second,
    ):
        reports = [json.loads(each.communicate()[0].splitlines()[-1]) for each in (first, second)]
    assert reports[0] == reports[1]
    # Each rank alone has three quarters of its units silent.
    assert [reports[0][name] for name in ("samples", "silent", "firing_rate")] == [80, 0.5, 0.25]


def test_early_steps_are_checked_more_often_and_the_page_plots_them():
    model, steps = network(), set()
    with nonlin.monitor(model, 20, lambda name, value, step: steps.add(step)) as monitor:
        train(model, 45)
    assert sorted(steps) == [0, 1, 2, 4, 8, 16, 20, 40]
    report = monitor.report()
    assert report.step == report.to_dict()["step"] == 40 and "step 40" in str(report)
    assert [step for step, _ in report.history["dead"]["1"]] == sorted(steps)
    assert "Statistics over time" in report.to_html()


@pytest.mark.parametrize("steps", [12, 18])
def test_nan_between_the_checks_is_found_at_the_next_or_on_exit(steps):
    model = network()
    with pytest.warns(HealthWarning, match="since step 10"), nonlin.monitor(model) as monitor:
        for step in range(steps):
            model(torch.randn(64, 8) * (torch.nan if step == 10 else 1)).sum().backward()
    assert monitor.report().verdict == "error"


def test_weights_that_the_last_step_has_ruined():
    model = network()
    with pytest.warns(HealthWarning, match="3.weight"), nonlin.monitor(model) as monitor:
        train(model, 6)
        model[3].weight.data[0, 0] = torch.nan
    assert monitor.report().verdict == "error"


def test_without_a_step_it_says_so():
    with nonlin.monitor(network()) as monitor:
        text = str(monitor.report())
    assert "has not run yet" in text and "LSTM" not in text


def test_a_gradient_that_is_cut_off():
    model = network()
    model[2].register_forward_hook(lambda module, args, output: output.detach())
    with pytest.warns(HealthWarning, match="no_gradient at layer 0"), nonlin.monitor(model):
        train(model, 2)


def test_a_check_keeps_nothing_alive_that_a_checkpoint_would_drop():
    def part(x):
        for _ in range(10):
            x = x + 2 * x * torch.sigmoid(x * 3) - x.flip(0).tanh()
        return x

    model = module_of(
        lambda m, x: checkpoint(part, m.layer(x), use_reentrant=False), layer=nn.Linear(8, 2048)
    )
    x = torch.randn(256, 8)
    plain = allocated(lambda: model(x)).peak
    with warnings.catch_warnings(action="ignore"), nonlin.monitor(model):
        assert allocated(lambda: model(x)).peak < 2.5 * plain


def test_a_call_under_torch_func_is_no_step():
    model = network()
    with nonlin.monitor(model) as monitor:
        gradient = torch.func.grad(lambda x: model(x).sum())(torch.randn(64, 8))
    assert gradient.any() and monitor.steps == 0
