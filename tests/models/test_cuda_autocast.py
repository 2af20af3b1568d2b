"""CUDA's autocast runs `pow` and the norms in float32, which the CPU's does not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

from nonlin.models.meta import TensorSpec, find_meta
from support.models import WIDTH, accelerated, assert_agree, held, kernel_nodes, module_of, rows

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("any_size")]


@pytest.mark.parametrize(
    ("func", "others", "dtype"),
    [
        (torch.pow, [3], torch.float32),
        (F.layer_norm, [(WIDTH,)], torch.float32),
        (torch.tanh, [], torch.bfloat16),
    ],
)
def test_the_dtypes_are_those_of_fake_cuda_tensors(func, others, dtype):
    x = TensorSpec(torch.bfloat16, (64, WIDTH), (WIDTH, 1), False, torch.device("cuda", 0))
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            meta = find_meta(func, [x, *others], (), grad_enabled=False, has_deferred_input=False)
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert meta.has_kernel and meta.result == x._replace(dtype=dtype)


@pytest.fixture
def like_cuda():
    def widened(operator):
        def run(x, *others):
            with torch.autocast("cpu", enabled=False):
                return operator(x.float(), *others)

        return run

    with torch.library._scoped_library("aten", "IMPL") as library:
        for operator in (torch.ops.aten.pow.Tensor_Scalar, torch.ops.aten.layer_norm.default):
            library.impl(operator, widened(operator), "AutocastCPU")
        yield


@pytest.mark.usefixtures("like_cuda")
def test_formulas_and_norms_that_widen_are_still_fused():
    @torch.autocast("cpu")
    def forward(self, x):
        h = self.up(self.norm(self.first(x)))
        h = 0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * torch.pow(h, 3.0))))
        self.dtypes = self.norm(x.bfloat16()).dtype, h.dtype
        return self.down(h)

    layers = {"first": nn.Linear(WIDTH, 17), "up": nn.Linear(17, 96), "down": nn.Linear(96, 2)}
    original = module_of(forward, **layers, norm=lambda x: F.layer_norm(x, x.shape[-1:]))
    model = accelerated(original)
    assert_agree(model, original, rows(), tolerance=1e-2)
    assert model.dtypes == original.dtypes == (torch.float32,) * 2
    assert len(kernel_nodes(model(rows()))) == 2
    assert held(model, rows()) < 0.4 * held(original, rows())
