import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.workloads import demo
from support.models import rows, stack

pytestmark = pytest.mark.cpu_only


def chain(*activations):
    torch.manual_seed(0)
    return nn.Sequential(*[part for each in activations for part in (nn.Linear(6, 6), each)])


X = torch.linspace(-9, 9, 60).view(10, 6)


def test_modules_are_matched_by_what_they_compute():
    model = chain(demo.TanhGELU(), nn.GELU(), nonlin.nn.GELU(), nn.SiLU())
    before = model(X)
    report = nonlin.swap(model, "gelu", "x * tanh(softplus(x))", inputs=X)
    expected = chain(nn.Mish(), nn.Mish(), nn.Mish(), nn.SiLU())(X)
    torch.testing.assert_close(model(X), expected)
    assert report.layers == ["1", "3", "5"] and model.training
    assert report.largest_change == pytest.approx((expected - before).abs().max().item(), 1e-4)
    change = (expected - before).norm() / before.norm()
    assert report.relative_change == pytest.approx(change.item(), 1e-4)


@pytest.mark.parametrize("layers", ["3", ["[34]"], lambda name: name == "3"])
def test_a_filter_parts_a_shared_module(layers):
    model = chain(*[nn.ReLU()] * 3)
    assert nonlin.swap(model, "relu", "tanh", layers=layers).layers == ["3"]
    torch.testing.assert_close(model(X), chain(nn.ReLU(), nn.Tanh(), nn.ReLU())(X))


def test_a_module_is_copied_to_each_place_in_the_models_dtype():
    model = chain(nn.LeakyReLU(0.2), nn.LeakyReLU(0.3), nn.ReLU6()).double()
    nonlin.swap(model, "leaky_relu", nn.PReLU())
    assert model[1] is not model[3] and model[3].weight.dtype == torch.float64
    assert nonlin.swap(model, nn.ReLU6, "elu").layers == ["5"]


class Calls(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = chain(nn.ReLU())

    def forward(self, x):
        y = F.relu(x) - torch.relu(-x) + nonlin.reglu(x, x) + x.clamp(min=0)
        y.relu_()
        return self.inner(y)


def test_calls_in_a_forward():
    def expected(model, f):
        return model.inner(f(f(X) - f(-X) + f(X) * X + X.clamp(min=0)))

    model = Calls()
    nonlin.swap(model, "relu", "elu", layers=lambda name: not name)
    nonlin.accelerate(model)
    nonlin.restore(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for each in (model, *copies, torch.compile(model, backend="eager")):
        torch.testing.assert_close(each(X), expected(model, F.elu))
    torch.testing.assert_close(Calls()(X), expected(model, F.relu))
    assert nonlin.diagnose(model, X).layers[0].activation == "elu"
    nonlin.swap(model, "elu", "silu")
    torch.testing.assert_close(model(X), expected(model, F.silu))


def test_a_call_that_backward_would_repeat_is_refused():
    class Checkpointed(nn.Module):
        def forward(self, x):
            return checkpoint(F.relu, x, use_reentrant=False)

    model = Checkpointed()
    with pytest.raises(RuntimeError, match="Make it a module"):
        nonlin.swap(model, "relu", "gelu", inputs=X)
    assert torch.equal(model(X), X.relu())


def test_torchs_encoder_leaves_its_fast_path():
    def encoder(activation):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(6, 2, 8, activation=activation, batch_first=True)
        return nn.TransformerEncoder(layer, 2).eval()

    model, padding = encoder("relu"), torch.arange(10)[None] > 7
    assert len(nonlin.swap(model, "relu", "gelu").layers) == 2
    with torch.no_grad():
        ours, theirs = (m(X[None], src_key_padding_mask=padding) for m in (model, encoder(F.gelu)))
    torch.testing.assert_close(ours[:, :8], theirs[:, :8])


def test_an_accelerated_gate():
    plain, x = stack(), rows()
    fast = copy.deepcopy(plain)
    nonlin.accelerate(fast)
    reports = [nonlin.swap(model, "silu", "tanh", inputs=x) for model in (plain, fast)]
    assert reports[0].layers == reports[1].layers and reports[1].relative_change > 0.01
    torch.testing.assert_close(fast(x), plain(x), atol=1e-4, rtol=1e-4)


def test_refusals_name_the_cause_and_change_nothing():
    model = chain(nn.ReLU6(), nn.Tanh())
    with pytest.raises(ValueError, match=r"no relu to replace\. It has: relu6, tanh\."):
        nonlin.swap(model, "relu", "gelu")
    with pytest.raises(ValueError, match="in those layers"):
        nonlin.swap(model, "tanh", "gelu", layers="encoder")
    with pytest.raises(ValueError, match="No activation is called"):
        nonlin.swap(model, "tanh", "gleu")
    with pytest.raises(RuntimeError):
        nonlin.swap(model, "tanh", "gelu", inputs=torch.ones(5))
    assert type(model[3]) is nn.Tanh


def test_a_subclass_with_its_own_forward_is_not_taken_for_its_base():
    class Doubled(nonlin.nn.QuickGELU):
        def forward(self, x):
            return 2 * super().forward(x)

    model = chain(Doubled(), nonlin.nn.QuickGELU())
    nonlin.swap(model, "quick_gelu", "relu")
    assert isinstance(model[1], Doubled)
    assert torch.equal(model[3](X), X.relu())
