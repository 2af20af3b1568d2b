"""An `autograd.Function` gets real tensors, even through an `apply` that was bound beforehand."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support.models import Gated, accelerated, assert_agree, module_of, rows

pytestmark = pytest.mark.usefixtures("any_size")


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=2.0):
        assert type(x) is torch.Tensor
        result = F.silu(x) * factor
        assert type(result) is torch.Tensor
        return result

    backward = staticmethod(lambda ctx, grad: (3 * grad, None))


scale = Scale.apply


def model_with(call):
    return module_of(lambda self, x: call(F.gelu(self.block(x)) * x).tanh(), block=Gated())


@pytest.mark.parametrize("apply", [scale, lambda x: Scale.apply(x)], ids=["bound", "looked up"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_nothing_is_deferred_into_it_or_inside_it(apply, reentrant):
    model, x = accelerated(original := model_with(apply)), rows()
    found = []
    for each in (model, original):
        y = each(x) if reentrant is None else checkpoint(each, x, use_reentrant=reentrant)
        y.sum().backward()
        found.append([y, *(parameter.grad for parameter in each.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_bound_apply_still_compiles_to_one_graph():
    accelerated(Gated())(x := rows())
    compiled = torch.compile(lambda x: scale(x, 2.0) + 1, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), F.silu(x) * 2 + 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x).sum().backward()
    assert x.grad.eq(3).all()


def test_a_forward_may_be_replaced_and_put_back():
    class Inheriting(Scale):
        pass

    model = accelerated(original := model_with(Inheriting.apply))
    assert_agree(model, original, x := rows())
    with mock.patch.object(Inheriting, "forward", staticmethod(lambda ctx, x, factor: -x)):
        assert torch.equal(Inheriting.apply(x, 2.0), -x)
    assert Inheriting.forward is Scale.forward
    assert type(Inheriting) is type(torch.autograd.Function)
