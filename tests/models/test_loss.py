"""accelerate fuses a head with its loss, and the logits behave as eager's."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nonlin
from nonlin.measure.memory import allocated
from support.models import accelerated, kernel_names

pytestmark = pytest.mark.usefixtures("any_size")

CLASSES, WIDTH, BATCH, TOKENS = 2048, 16, 4, 256
LOGITS_BYTES = BATCH * TOKENS * CLASSES * 4


class Model(nn.Module):
    def __init__(self, finish=lambda self, z: z, loss=None, bias=True):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(CLASSES, WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES, bias)
        self.head.weight = self.embedding.weight
        self.scale, self.finish, self.loss = nn.Parameter(torch.tensor(0.8)), finish, loss

    def forward(self, ids):
        logits = self.finish(self, self.head(self.norm(self.embedding(ids))))
        return logits, self.loss and self.loss(logits, ids)


def flat(logits, ids, **options):
    return F.cross_entropy(logits.view(-1, CLASSES), ids.roll(1).view(-1), **options)


def shifted(logits, ids):
    rows = logits[..., :-1, :].contiguous().float()
    return nn.CrossEntropyLoss()(rows.view(-1, rows.size(-1)), ids[..., 1:].reshape(-1))


def weighted_tokens(logits, ids):
    return (flat(logits, ids, reduction="none") * torch.linspace(0, 1, ids.numel())).mean()


def scaled_in_place(logits, ids):
    loss = flat(logits, ids, reduction="sum")
    loss /= 1000
    return loss


LOSSES = {
    "flat": flat,
    "shifted": shifted,
    "reshaped": lambda z, ids: F.cross_entropy(
        z[:, 1:].reshape(-1, CLASSES), ids[:, :-1].flatten()
    ),
    "transposed": lambda z, ids: F.cross_entropy(z.transpose(1, 2), ids.roll(1)),
    "time first": lambda z, ids: F.cross_entropy(z.permute(1, 2, 0), ids.T.roll(1)),
    "last token": lambda z, ids: F.cross_entropy(z[:, -1], ids[:, 0]),
    "temperature": lambda z, ids: flat(z / 1.7, ids),
    "smoothed": lambda z, ids: flat(z, ids, label_smoothing=0.1, weight=torch.arange(CLASSES) / 9),
    "masked": lambda z, ids: flat(z, ids.where(ids % 7 == 0, -100)),
    "nonlin's": lambda z, ids: nonlin.cross_entropy(z.flatten(0, 1), ids.flatten().roll(1)),
    "two losses": lambda z, ids: flat(z, ids) + flat(z, ids.flip(1)),
    **{each.__name__: each for each in (weighted_tokens, scaled_in_place)},
}
FINISHES = {
    "soft cap": lambda self, z: torch.tanh(z / 5) * 5,
    "learned scale": lambda self, z: z * self.scale,
    "in place": lambda self, z: z.div_(3),
    "bias for each class": lambda self, z: z + torch.linspace(0, 1, CLASSES)[None],
}


def ids():
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)
    return torch.randint(CLASSES, (BATCH, TOKENS), generator=generator)


def step(model, after=None):
    logits, loss = model(ids())
    loss = after(logits, ids()) if after else loss
    model.zero_grad()
    loss.backward()
    return logits, loss


def assert_same_step(model, original, after=None, tolerance=1e-4):
    found, expected = (
        [*step(each, after), *[p.grad for p in each.parameters()]] for each in (model, original)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
            assert (ours - theirs).float().norm() <= tolerance * theirs.float().norm()


def assert_lean(model, after=None):
    assert "NonlinLinearCrossEntropyBackward" in kernel_names(step(model, after)[1])
    if torch.get_default_device().type == "cpu":  # On a GPU these tokens are one chunk.
        assert allocated(lambda: step(model, after)).peak < LOGITS_BYTES / 2


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("is_inside", [True, False], ids=["the model's", "the user's"])
def test_a_loss_is_fused_wherever_it_is_written(name, is_inside):
    after = None if is_inside else LOSSES[name]
    model = accelerated(original := Model(loss=LOSSES[name] if is_inside else None))
    assert_same_step(model, original, after)
    assert_lean(model, after)


@pytest.mark.parametrize("name", FINISHES)
@pytest.mark.parametrize("is_inside", [True, False], ids=["the model's", "the user's"])
def test_a_formula_of_the_logits(name, is_inside):
    after = None if is_inside else shifted
    model = accelerated(original := Model(FINISHES[name], shifted if is_inside else None))
    assert_same_step(model, original, after)
    assert_lean(model, after)


@pytest.mark.parametrize(
    "after",
    [
        lambda z, ids: F.cross_entropy(z.view(-1, CLASSES // 2), ids.view(-1).repeat(2) // 2),
        lambda z, ids: F.cross_entropy(z[..., 1:].flatten(0, 1), ids.flatten() // 2),
        lambda z, ids: F.cross_entropy(z, ids.repeat(1, 8) % TOKENS) + z[0, 0].mean(),
        lambda z, ids: F.cross_entropy(z[ids > 9], ids[ids > 9]),
        lambda z, ids: flat(z, ids) + z.logsumexp(-1).square().mean(),
        lambda z, ids: (z[:, 0].mul_(2), flat(z, ids))[1],
        lambda z, ids: (view := z.view(-1, CLASSES), z.mul_(2), flat(view, ids))[2],
        lambda z, ids: z.log_softmax(-1).gather(-1, ids[..., None]).mean(),
    ],
)
def test_any_other_use_of_the_logits_is_right(after):
    assert_same_step(accelerated(original := Model()), original, after)


@pytest.mark.parametrize("is_inside", [True, False])
def test_autocast_with_the_logits_converted_outside(is_inside):
    model = accelerated(original := Model(loss=shifted if is_inside else None))
    for each in (model, original):
        each.forward = torch.autocast(ids().device.type, torch.bfloat16)(each.forward)
    after = None if is_inside else lambda z, ids: flat(z.float(), ids)
    assert_same_step(model, original, after, tolerance=1e-2)
    assert_lean(model, after)


def by_optimiser(model):
    torch.optim.AdamW(model.parameters(), lr=1.0, fused=True).step()


def by_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(2)


@pytest.mark.parametrize(
    "change", [by_optimiser, by_data, lambda m: m.load_state_dict(Model().state_dict())]
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_the_logits_are_those_of_their_forward_pass(change, is_mapped):
    original = Model(FINISHES["learned scale"], flat)
    model = copy.deepcopy(original)
    if is_mapped and model.head.weight.is_cpu:
        model.head.weight.data = torch.from_numpy(model.head.weight.detach().numpy().copy())
    nonlin.accelerate(model)
    address = model.head.weight.data_ptr()
    logits, _ = step(model)
    change(model)
    assert change is not by_optimiser or model.head.weight.data_ptr() == address
    torch.testing.assert_close(logits, step(original)[0])
    assert type(logits) is torch.Tensor


@pytest.mark.parametrize(
    "read",
    [
        lambda z: z.detach().cpu().numpy(),
        lambda z: z.data,
        lambda z: torch.tensor(z.tolist()),
        lambda z: torch.cat([z, z]),
        lambda z: z.argmax(-1),
        lambda z: (torch.save(z, file := io.BytesIO()), torch.load(io.BytesIO(file.getvalue())))[1],
    ],
)
def test_ways_to_read_them(read):
    model = accelerated(original := Model(loss=flat))
    torch.testing.assert_close(read(step(model)[0]), read(step(original)[0]))


@pytest.mark.parametrize("when", ["before", "after", "by grad"])
def test_their_own_gradient_is_there_for_whoever_asks(when):
    model, found = accelerated(original := Model()), []
    for each in (model, original):
        logits, _ = each(ids())
        if when == "before":
            logits.retain_grad()
        loss = flat(logits * each.scale, ids())
        if when == "after":
            logits.retain_grad()
        grad = torch.autograd.grad(loss, logits)[0] if when == "by grad" else loss.backward()
        found.append(
            [grad, logits.grad if grad is None else None, each.scale.grad, each.head.weight.grad]
        )
    torch.testing.assert_close(*found)


def test_a_value_between_the_logits_and_the_loss_has_its_gradient_too():
    model, found = accelerated(original := Model()), []
    for each in (model, original):
        logits, _ = each(ids())
        halved = logits / 2
        loss = flat(halved, ids()) + halved.square().mean()
        found.append(torch.autograd.grad(loss, [halved, logits, each.head.weight]))
    torch.testing.assert_close(*found)


def test_a_hook_on_a_view_that_the_loss_has_skipped_is_refused():
    logits, _ = accelerated(Model())(ids())
    rows = logits.view(-1, CLASSES)
    loss = F.cross_entropy(rows, ids().view(-1))
    rows.retain_grad()
    with pytest.raises(RuntimeError, match="Add the hook before the loss"):
        loss.backward()


@pytest.mark.parametrize("own_loss", [None, flat])
def test_a_compiled_loss(own_loss):
    compiled = torch.compile(shifted, backend="eager", fullgraph=own_loss is None)
    assert_same_step(accelerated(original := Model(loss=own_loss)), original, compiled)


def test_a_slice_whose_bound_is_a_tensor_is_taken_at_once():
    def after(logits, ids):
        start = torch.tensor(1)
        part = logits[:, start : start + 9]
        start += 9
        return F.cross_entropy(part.flatten(0, 1), ids[:, :9].flatten())

    assert_same_step(accelerated(original := Model()), original, after)


@pytest.mark.cpu_only
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation_with_labels_is_as_lean(context):
    model = accelerated(original := Model(loss=shifted).eval())
    with context():
        assert allocated(lambda: model(ids())).peak < LOGITS_BYTES / 4
        found, expected = model(ids()), original(ids())
    torch.testing.assert_close(found, expected)


@pytest.mark.cpu_only
def test_a_loss_that_is_kept_keeps_no_weights():
    model, losses = accelerated(Model(loss=flat)), []
    optimiser = torch.optim.SGD(model.parameters())

    def train():
        _, loss = step(model)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss)

    train()
    gc.disable()
    try:
        assert allocated(train).held < model.head.weight.nbytes / 2
    finally:
        gc.enable()


def test_an_adapter_on_the_head_trains():
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(target_modules=["head"], init_lora_weights=False)
    original = inject_adapter_in_model(config, Model(loss=flat))
    assert_same_step(accelerated(original), original)


def test_a_label_outside_the_classes_raises():
    with pytest.raises(IndexError, match="out of bounds"), torch.device("cpu"):
        logits, _ = accelerated(Model())(torch.ones(BATCH, TOKENS).long())
        flat(logits, torch.full((BATCH, TOKENS), CLASSES))


def test_the_report_names_it():
    model = Model(loss=flat)
    report = nonlin.accelerate(model, inputs=ids())
    assert ("head", "linear_cross_entropy") in [(e.path, e.formula) for e in report.changed]
    assert "NonlinLinearCrossEntropyBackward" in kernel_names(model(ids())[1])
