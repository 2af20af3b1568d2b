"""Programs that a remembered reading, a generated class or a stand-in would get wrong."""

import copy
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.models.deferred import Expr
from nonlin.ops.guard import function_modes
from support import torchscript
from support.models import (
    WIDTH,
    Gated,
    RMSNorm,
    accelerated,
    assert_agree,
    kernel_nodes,
    module_of,
    rows,
    stack,
)

pytestmark = pytest.mark.usefixtures("any_size")


def test_a_formula_may_read_its_inputs_shape_and_dtype():
    def forward(self, x):
        return torch.exp(F.relu(x) ** 2 / x.shape[-1]).clamp(max=torch.finfo(x.dtype).max)

    twin = accelerated(original := module_of(forward))
    for x in (rows(), torch.randn(9, 77), torch.randn(9, 77).half() * 90):
        assert_agree(twin, original, x, tolerance=2e-5 if x.dtype == torch.float32 else 1e-2)


def test_a_varying_number_compiles_no_kernel(monkeypatch):
    module = accelerated(module_of(lambda self, x: x * torch.sigmoid(self.beta * x), beta=1.1))
    (node,) = kernel_nodes(module(rows()))
    module.beta = 1.2
    assert kernel_nodes(module(rows()))[0].recorded[0] is node.recorded[0]


def test_a_forward_that_is_replaced_later_runs(monkeypatch):
    model, x = accelerated(RMSNorm()), rows()
    model(x)
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: -x)
    assert torch.equal(model(x), -x)


def test_no_class_changes():
    model = accelerated(original := stack(0.1))
    assert [*map(type, model.modules())] == [*map(type, original.modules())]


def test_a_shallow_copy_runs_as_itself():
    model = accelerated(module_of(lambda self, x: F.gelu(x) * self.scale, scale=1.0))
    other, x = copy.copy(model), rows()
    other.scale = 2.0
    torch.testing.assert_close(other(x), 2 * model(x))


def test_a_model_is_freed_without_the_garbage_collector():
    model = accelerated(stack())
    model(rows())
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.cpu_only
def test_an_array_that_shares_the_input_may_write_to_it():
    def forward(self, x):
        array = x.numpy()
        y = x * torch.sigmoid(x)
        array[:] = 0
        return y

    x = rows().detach()
    torch.testing.assert_close(accelerated(module_of(forward))(x.clone()), F.silu(x))


def test_a_write_from_another_thread_is_noticed():
    def forward(self, x):
        y = x * torch.sigmoid(x)
        with ThreadPoolExecutor() as pool:
            pool.submit(x.zero_)
        return y

    with pytest.raises(RuntimeError, match="Another thread"):
        accelerated(module_of(forward))(rows().detach())


def test_code_that_takes_the_memory_unseen_raises():
    model = accelerated(module_of(lambda self, x: torch.utils.dlpack.to_dlpack(F.gelu(x))))
    with pytest.raises(RuntimeError, match="data pointer"):
        model(rows().detach())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        torch.fx.symbolic_trace,
        lambda m: nn.Sequential(torchscript.script(m)),
        lambda m: torchscript.trace(accelerated(m), rows()),
        lambda m: torch.compile(m, backend="eager"),
    ],
)
def test_a_converted_model_can_be_accelerated(convert):
    model, x = convert(original := Gated()), rows()
    nonlin.accelerate(model, inputs=x)
    torch.testing.assert_close(model(x), original(x))


def test_an_input_that_torch_would_not_save_may_be_changed_before_backward():
    model, found = accelerated(original := RMSNorm().bfloat16()), []
    for each in (model, original):
        x = torch.linspace(-1, 2, 64 * WIDTH).view(64, WIDTH).bfloat16()
        y = each(x)
        x.zero_()
        found.append(torch.autograd.grad(y.float().square().sum(), each.weight))
    torch.testing.assert_close(*found)


def test_a_gradient_may_be_taken_inside_forward():
    def forward(self, x):
        hidden = self.block(x)
        (slope,) = torch.autograd.grad(F.gelu(hidden).sum(), hidden, create_graph=True)
        return slope + torch.func.grad(lambda y: y.sin().sum())(F.silu(x) * 2)

    assert_agree(accelerated(original := module_of(forward, block=Gated())), original, rows())


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_a_checkpoint_draws_one_mask_in_evaluation_too(reentrant, inside):
    def drop(x):
        return F.dropout(x * 2, 0.5, training=True)

    def forward(self, x):
        return checkpoint(drop, x, use_reentrant=reentrant) if inside else drop(x)

    model, x = accelerated(module_of(forward).eval()), rows()
    y = model(x) if inside else checkpoint(model, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(y == 0, x.grad == 0)


def test_a_checkpoint_that_starts_in_a_hook():
    model = accelerated(original := stack())
    for layer in model:
        composable_checkpoint(layer)
    assert_agree(model, original, rows())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_the_mode_ends_with_the_call(error):
    def forward(self, x):
        self.kept = F.gelu(x) * 2
        raise self.error

    model, x = accelerated(module_of(forward)), rows()
    model.error = error
    with pytest.raises(error):
        model(x)
    assert not function_modes()
    assert type(model.kept) is torch.Tensor
    torch.testing.assert_close(model.kept, F.gelu(x) * 2)


def test_a_users_own_mode_sees_each_call_first():
    class Replacing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return torch.sin(*args) if func is F.silu else func(*args, **kwargs or {})

    model = accelerated(original := stack())
    with Replacing():
        assert_agree(model, original, rows())


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward], ids=["module", "function"])
def test_a_compiled_part_gets_ordinary_tensors(wrap):
    def forward(self, x):
        return self.part(F.gelu(x) * 2).relu().square()

    model = accelerated(original := module_of(forward, part=Gated(), run=None))
    compiled = torch.compile(wrap(model._modules.pop("part")), backend="eager", fullgraph=True)
    model.part, x = compiled, rows()
    torch.testing.assert_close(model(x), original(x))


def test_a_cell_that_keeps_its_state_does_work_linear_in_its_steps(monkeypatch):
    def step(self, x):
        self.state = F.silu(self.layer(x + self.state))
        return self.state

    def unroll(self, x):
        return torch.stack([self.cell(x) for _ in range(self.steps)])

    visits, graph, found = [], Expr.graph, []
    monkeypatch.setattr(Expr, "graph", lambda self: visits.extend(g := graph(self)) or g)
    for steps in (100, 400):
        cell = module_of(step, layer=nn.Linear(WIDTH, WIDTH), state=0)
        accelerated(module_of(unroll, cell=cell, steps=steps))(rows()).sum().backward()
        found.append(len(visits))
        visits.clear()
    assert 0 < found[1] < 4.5 * found[0]


@pytest.mark.cpu_only
def test_training_in_a_thread_that_outlives_the_main_one():
    script = """
import threading, time, torch, nonlin
model = torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.GELU(), torch.nn.Linear(512, 8))
nonlin.accelerate(model)
def train():
    threading.main_thread().join()
    model(torch.ones(512, 8)).sum().backward()
    print(model[0].weight.grad.isfinite().all().item())
threading.Thread(target=train).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True"


@pytest.mark.filterwarnings("ignore")
def test_captums_deeplift():
    from captum.attr import DeepLift

    layers = nn.Linear(WIDTH, 96), nn.ReLU(), nn.Linear(96, 96), nn.ELU(), nn.Linear(96, 2)
    model, x = accelerated(original := nn.Sequential(*layers)), torch.randn(64, WIDTH)
    torch.testing.assert_close(*[DeepLift(m).attribute(x, target=0) for m in (model, original)])


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore")
def test_static_quantisation():
    from torch.ao import quantization as q

    layers = nn.Linear(WIDTH, 96), nn.ELU(), nn.LayerNorm(96), nn.Linear(96, 2)
    original = nn.Sequential(q.QuantStub(), *layers, q.DeQuantStub()).eval()
    original.qconfig, x, found = q.default_qconfig, torch.randn(64, WIDTH), []
    for model in (accelerated(original), original):
        prepared = q.prepare(model)
        prepared(x)
        found.append(q.convert(prepared)(x))
    torch.testing.assert_close(*found)


@pytest.mark.cpu_only
def test_restore_after_offloading_hooks_came_and_went():
    import accelerate

    model, x = accelerated(original := stack()), rows()
    accelerate.cpu_offload(model, "cpu")
    torch.testing.assert_close(model(x), original(x))
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert kernel_nodes(model(x))
    nonlin.restore(model)
    assert not kernel_nodes(model(x))


@pytest.mark.cpu_only
def test_a_model_that_version_0_1_pickled():
    saved = torch.load(Path(__file__).with_name("accelerated_at_0_1.pt"), weights_only=False)
    model = copy.deepcopy(saved["model"])
    torch.testing.assert_close(model(saved["x"]), saved["y"])
    assert (type(model[0]), type(model[3])) == (nn.Sequential, nn.Mish)
    assert kernel_nodes(model[3](rows()))
    nonlin.restore(model)
    assert not kernel_nodes(model[3](rows()))
