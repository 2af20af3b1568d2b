"""Faults beside the hidden activations, each with sound networks that look much like it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nonlin
from support import torchscript
from support.models import module_of

pytestmark = pytest.mark.cpu_only

X = torch.randn(256, 16, generator=torch.Generator().manual_seed(0))
CLASSES, BINARY, VALUES = X[:, :4].argmax(1), (X[:, :1] > 0).float(), 3 * X[:, :4]


def mlp(*end, last=4, first=16):
    return nn.Sequential(nn.Linear(first, 32), nn.ReLU(), nn.Linear(32, last), *end)


def alarms(model, y=CLASSES, loss=F.cross_entropy, x=X):
    findings = nonlin.diagnose(model, [(x, y)], loss).findings
    return [each for each in findings if each.severity != "info"]


def kinds(*args, **kwargs):
    return list(dict.fromkeys(each.kind for each in alarms(*args, **kwargs)))


def filled(model, **values):
    for name, value in values.items():
        model.get_parameter(name.replace("__", ".")).data.fill_(value)
    return model


def scaled(model, factor):
    for weight in model.parameters():
        weight.data *= factor
    return model


def fitted(model, y=CLASSES, loss=F.cross_entropy, lr=0.02, steps=150):
    optimiser = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(model(X), y).backward()
        optimiser.step()
    return model


def around(function, **parts):
    return module_of(
        lambda m, x: m.head(function(m, m.body(x))), body=mlp(last=16), head=mlp(), **parts
    )


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, h: h.detach(), "detach"),
        (lambda m, h: h.data, "data"),
        (lambda m, h: torch.from_numpy(h.detach().numpy()), "detach"),
        (lambda m, h: (h > 0).float(), "gt"),
        (lambda m, h: (4 * h).round(), "round"),
        (lambda m, h: F.one_hot(h.argmax(1), 16).float(), "argmax"),
        (lambda m, h: X + 0 * h, "exactly zero"),
    ],
)
def test_a_gradient_that_stops(function, cause):
    finding, *_ = alarms(around(function))
    assert (finding.kind, finding.layer) == ("no_gradient", "body.2") and cause in finding.evidence


def test_no_grad_is_a_fault_around_new_weights_and_not_around_trained_ones():
    def forward(m, x):
        with torch.no_grad():
            features = m.body(x)
        return m.head(features)

    assert kinds(module_of(forward, body=mlp(), head=mlp(first=4))) == ["no_gradient"]
    assert not kinds(module_of(forward, body=fitted(mlp()), head=mlp(first=4)))


def test_a_loss_without_any_gradient_is_an_error():
    (finding,) = alarms(mlp(), loss=lambda y, labels: (y.argmax(1) != labels).float())
    assert (finding.kind, finding.severity) == ("no_gradient", "error")


@pytest.mark.parametrize(
    "make",
    [
        lambda: around(lambda m, h: h + ((4 * h).round() - h).detach()),
        lambda: around(lambda m, h: h + m.side(h), side=filled(mlp(last=16), **{"2__weight": 0})),
        lambda: around(
            lambda m, h: h + m.scale * m.side(h),
            side=mlp(last=16),
            scale=nn.Parameter(torch.zeros(())),
        ),
        lambda: around(
            lambda m, h: h + m.side(X).detach(), side=mlp(last=16).requires_grad_(False)
        ),
        lambda: around(lambda m, h: h + m.body(X).detach()),
        lambda: around(lambda m, h: (m.side(h), h)[1], side=mlp()),
    ],
    ids=["straight through", "zero layer", "zero scale", "frozen", "two uses", "unused head"],
)
def test_a_gradient_that_need_not_arrive(make):
    assert not kinds(make())


def squared_error(output, target):
    return (target - output) ** 2


@pytest.mark.parametrize(
    ("model", "y", "loss"),
    [
        (lambda: mlp(nn.ReLU()), CLASSES, F.cross_entropy),
        (lambda: mlp(nn.Softmax(1)), CLASSES, nn.CrossEntropyLoss()),
        (lambda: mlp(nn.Tanh(), nn.LogSoftmax(1)), CLASSES, F.nll_loss),
        (lambda: mlp(nn.Softmax(1)), CLASSES, F.nll_loss),
        (lambda: mlp(nn.LogSoftmax(0)), CLASSES, F.nll_loss),
        (mlp, CLASSES, lambda y, labels: F.cross_entropy(y.sigmoid(), labels)),
        (lambda: mlp(nn.Sigmoid(), nn.Flatten(0), last=1), BINARY[:, 0], nn.BCEWithLogitsLoss()),
        (lambda: mlp(nn.Softmax(1), last=1), BINARY, F.binary_cross_entropy),
        (lambda: mlp(last=1), 0 * CLASSES, F.cross_entropy),
        (lambda: mlp(nn.Tanh()), VALUES, F.mse_loss),
        (lambda: mlp(nn.ReLU()), VALUES, squared_error),
    ],
)
def test_an_output_activation_that_does_not_suit_the_loss(model, y, loss):
    assert kinds(model(), y, loss)[0] == "output_activation"


@pytest.mark.parametrize(
    ("model", "y", "loss"),
    [
        (lambda: mlp(nn.LogSoftmax(1)), CLASSES, F.nll_loss),
        (lambda: mlp(nn.LogSoftmax(1)), CLASSES, F.cross_entropy),
        (lambda: mlp(nn.Softmax(1)), CLASSES, lambda y, labels: F.nll_loss(y.log(), labels)),
        (mlp, CLASSES, lambda y, labels: F.cross_entropy(30 * torch.tanh(y / 30), labels)),
        (lambda: mlp(nn.Sigmoid(), last=1), BINARY, F.binary_cross_entropy),
        (lambda: mlp(nn.Softplus()), VALUES.abs(), F.l1_loss),
        (mlp, VALUES.tanh() * 5, lambda y, target: F.mse_loss(5 * y.tanh(), target)),
        (lambda: mlp(last=1), BINARY, lambda y, t: F.relu(1 - (2 * t - 1) * y - 9)),
    ],
)
def test_one_that_suits_it(model, y, loss):
    assert "output_activation" not in kinds(model(), y, loss)


def test_the_remedy_takes_the_output_activation_away():
    model = mlp(nn.Softmax(1))
    exec(alarms(model)[0].remedy, {"torch": torch, "model": model})
    assert nonlin.diagnose(model, [(X, CLASSES)], F.cross_entropy).verdict == "healthy"


def test_huge_logits_are_a_fault_only_if_they_are_wrong():
    assert kinds(nn.Sequential(mlp(last=16), scaled(nn.Linear(16, 4), 300))) == ["huge_logits"]
    confident = fitted(mlp())
    assert not kinds(nn.Sequential(confident[:2], scaled(confident[2], 100)))


def recurrent(cell):
    return module_of(
        lambda m, x: m.head(m.cell(x.view(-1, 4, 4))[0][:, -1]), cell=cell, head=nn.Linear(16, 4)
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_saturated_gates(kind):
    assert not kinds(model := recurrent(kind(4, 16, batch_first=True)))
    finding, *_ = alarms(model := recurrent(scaled(kind(4, 16, batch_first=True), 60)))
    assert finding.kind == "saturation" and "erases" in finding.remedy
    exec(finding.remedy, {"torch": torch, "model": model})
    assert not kinds(model)


@pytest.mark.parametrize(("bias", "expected"), [(6, []), (-8, ["saturation"])])
def test_a_forget_gate_may_be_held_open_but_not_shut(bias, expected):
    cell = nn.LSTM(4, 16, batch_first=True)
    cell.bias_ih_l0.data[16:32] = bias
    assert kinds(recurrent(cell)) == expected


def test_the_steps_of_a_cell_are_one_site():
    model = module_of(lambda m, x: m.cell(x, m.cell(x)), cell=nn.GRUCell(16, 4))
    layers = nonlin.diagnose(model, X).layers
    assert (layers[0].name, layers[0].samples) == ("cell:reset_gate", 512)


@pytest.mark.parametrize(
    "attend",
    [
        lambda m, q: torch.softmax(q @ m.key(q).mT, -1) @ q,
        lambda m, q: nonlin.softmax(q @ m.key(q).mT) @ q,
        lambda m, q: F.scaled_dot_product_attention(q, m.key(q), q, is_causal=True),
        lambda m, q: m.torchs(q, q, q, need_weights=False)[0],
    ],
)
@pytest.mark.parametrize(("size", "expected"), [(1, []), (15, ["softmax_collapse"])])
def test_attention_that_has_collapsed(attend, size, expected):
    parts = {"key": nn.Linear(16, 16), "torchs": nn.MultiheadAttention(16, 2, batch_first=True)}
    model = module_of(
        lambda m, x: m.head(attend(m, size * x.view(16, 16, 16)).flatten(0, 1) / size),
        head=mlp(),
        **parts,
    )
    assert kinds(model) == expected


class Mixture(nn.Module):
    def __init__(self, favour, top):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 8), nn.ModuleList(mlp() for _ in range(8))
        self.router.bias.data[:top] += favour
        self.top = top

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(self.top)
        total = x.new_zeros(len(x), 4)
        for index, expert in enumerate(self.experts):
            rows, place = torch.where(chosen == index)
            if len(rows):
                total[rows] += weights[rows, place, None] * expert(x[rows])
        return total


def test_a_router_that_has_collapsed_and_experts_that_never_run():
    assert not kinds(Mixture(0, 2))
    assert kinds(Mixture(4, 2)) == ["idle_experts"]
    assert kinds(Mixture(9, 1)) == ["softmax_collapse", "idle_experts"]


def test_a_new_batch_norm_in_evaluation_mode():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), mlp())
    (finding,) = alarms(model.eval())
    assert (finding.kind, finding.layer, finding.remedy) == (
        "evaluation_mode",
        "1",
        "model.train()",
    )
    model.train()(X)
    assert not kinds(model.eval())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "part", "reason"),
    [
        (lambda: nn.Sequential(mlp(last=16), torchscript.script(mlp())), "1", "TorchScript"),
        (
            lambda: around(lambda m, h: m.plain[0](h), plain=[nn.Linear(16, 16)]),
            "(the model)",
            "not one of the model's parameters",
        ),
        (
            lambda: around(lambda m, h: nonlin.get("x / norm(x, dim=-1, keepdim=True)")(h)),
            "(the model)",
            "rows",
        ),
        (lambda: around(lambda m, h: torch.vmap(torch.tanh)(h)), "(the model)", "torch.func"),
        (lambda: around(lambda m, h: h, spare=mlp()), "spare", "never ran"),
        (lambda: around(lambda m, h: nonlin.stochastic_gate(h)), "(the model)", "random"),
        (lambda: around(lambda m, h: h * m.gate(h[:2]).mean(), gate=mlp()), "gate.1", "enough"),
    ],
)
def test_what_was_not_seen_is_named_beside_the_verdict(make, part, reason):
    report = nonlin.diagnose(make(), X)
    assert report.verdict == "partly checked" and list(report.unseen) == [part]
    assert reason in " ".join(report.tables()[0].notes)


@pytest.mark.parametrize("loss", [F.cross_entropy, None])
def test_a_network_that_has_learned_keeps_its_weights(loss):
    model = fitted(nn.Sequential(mlp(last=64), nn.ReLU(), nn.Linear(64, 4)))
    wider = nn.Sequential(model[0], nn.ConstantPad1d((0, 100), -9.0), nn.ReLU())
    model = module_of(lambda m, x: m.head(m.wider(x)[:, :64]), wider=wider, head=model[2])
    finding, *_ = alarms(model, loss=loss)
    assert finding.kind == "dead_units" and "keeps the weights" in finding.remedy


def test_units_that_a_learning_rate_has_killed_get_a_lower_one():
    model = fitted(nn.Sequential(mlp(last=32), nn.ReLU(), mlp(first=32)), lr=1.0)
    finding, *_ = alarms(model)
    assert "erases" in finding.remedy and "learning rate" in finding.remedy


def test_a_sine_network_is_not_told_to_use_relu():
    sine = module_of(lambda m, x: torch.sin(30 * x))
    model = nn.Sequential(
        *[p for _ in range(6) for p in (nn.Linear(16, 16), sine)], nn.Linear(16, 4)
    )
    assert alarms(model)[0].remedy.startswith("nonlin.init_(model)")
    assert not kinds(nonlin.init_(model))


def test_an_activation_whose_result_is_dropped():
    assert kinds(around(lambda m, h: (F.relu(h), h)[1])) == ["unused_activation"]
    assert not kinds(around(lambda m, h: (F.relu(h, inplace=True), h)[1]))


@pytest.mark.parametrize(("every", "expected"), [(1, ["no_gradient"]), (2, [])])
def test_a_state_that_is_detached_at_every_step(every, expected):
    def forward(m, x):
        state = None
        for step in range(4):
            state = m.cell(x, state if state is None or step % every else state.detach())
        return state

    assert kinds(module_of(forward, cell=nn.GRUCell(16, 4))) == expected


def test_nan_that_only_the_gradient_shows():
    (finding,) = alarms(
        module_of(
            lambda m, x: (h := m.layer(x)).where(h < 0, h.roll(1).sqrt().nan_to_num()),
            layer=nn.Linear(16, 4),
        )
    )
    assert (finding.kind, finding.layer) == ("non_finite", "layer")


def test_a_forward_without_named_arguments_gets_what_the_loss_does_not_need():
    model = module_of(lambda m, *inputs: m.net(inputs[0] + inputs[1]), net=mlp())
    assert nonlin.diagnose(model, [(X, X, CLASSES)], F.cross_entropy).verdict == "healthy"


@pytest.mark.parametrize(
    "cut", [torch.sign, torch.detach, lambda w: w.data, lambda w: (16 * w).round()]
)
def test_a_weight_that_is_cut_off_beside_its_bias(cut):
    def network(change):
        return around(
            lambda m, h: F.linear(h, change(m.own.weight) / 8, m.own.bias), own=nn.Linear(16, 16)
        )

    assert [(each.kind, each.layer) for each in alarms(network(cut))] == [("no_gradient", "own")]
    assert not kinds(network(lambda w: w + (cut(w) - w).detach()))


def test_a_loss_that_is_made_anew_from_its_number():
    def loss(y, labels):
        return torch.tensor(F.cross_entropy(y, labels).item(), requires_grad=True)

    assert kinds(mlp(), loss=loss) == ["no_gradient"]


def test_a_shared_activation_is_not_taken_away_whole():
    layers = {"first": nn.Linear(16, 16), "last": nn.Linear(16, 4), "act": nn.ReLU()}
    (finding,) = alarms(module_of(lambda m, x: m.act(m.last(m.act(m.first(x)))), **layers))
    assert finding.remedy.startswith("# Remove the last relu")


@pytest.mark.parametrize(
    ("y", "loss"),
    [
        (CLASSES.where(torch.arange(256) % 5 == 0, -100), nn.CrossEntropyLoss(reduction="none")),
        (F.one_hot(CLASSES).float(), nn.CrossEntropyLoss(reduction="sum")),
        (CLASSES, nn.CrossEntropyLoss(torch.full((4,), 1e-3), reduction="none")),
    ],
)
def test_no_weight_or_reduction_makes_a_new_network_look_as_if_it_had_learned(y, loss):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    assert "saturation" in kinds(model, y, loss, 300 * X)


def test_sound_networks_with_unusual_losses_and_parts():
    assert not kinds(mlp(last=1), BINARY, nn.BCEWithLogitsLoss(pos_weight=torch.tensor(50.0)))
    hinge = lambda y, t: F.relu(1 - (2 * t - 1) * y).mean()  # noqa: E731
    assert not kinds(fitted(mlp(last=1), BINARY, hinge, 0.05, 300), BINARY, hinge)
    target = module_of(
        lambda m, x: m.online(x) + torch.no_grad()(m.target)(x), online=mlp(), target=mlp()
    )
    assert not kinds(target)
    spectrum = nn.Parameter(torch.randn(9, dtype=torch.cfloat))
    assert not kinds(around(lambda m, h: torch.fft.irfft(torch.fft.rfft(h) * m.own), own=spectrum))


def test_an_average_of_probabilities_is_no_logit():
    model = module_of(
        lambda m, x: torch.stack([m.a(x), m.b(x)]).mean(0),
        a=mlp(nn.Softmax(1)),
        b=mlp(nn.Softmax(1)),
    )
    assert kinds(model) == ["output_activation"]
