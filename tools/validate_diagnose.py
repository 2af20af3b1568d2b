"""Count diagnose's hits on planted faults and its false alarms on healthy networks.

    python tools/validate_diagnose.py [--seeds 3] [--no-pretrained]

Each small network is also trained on scikit-learn's digits: a sick one before and after its first
printed remedy, a healthy one to confirm that it is. Pretrained models are downloaded by name.
"""

import argparse
import copy
import functools
import itertools
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits, load_sample_images
from torch import nn
from torch.nn import functional as F

import nonlin
from nonlin.display import Table
from nonlin.display.terminal import Stacked

WIDTH, TRAINING_ROWS, STEPS = 48, 1400, 250
# A network has learned if it gets this share of the held-out digits right.
LEARNED = 0.8


@functools.cache
def digits():
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    x = torch.tensor(x, dtype=torch.float32)[order]
    return (x - x.mean()) / x.std(), torch.tensor(y)[order]


def mlp(activation, depth, gain=None, bias=None, norm=None, last=None):
    """Weights of deviation gain / √fan_in and no bias or, without a gain, torch's default."""
    layers = []
    for fan_in in (64, *[WIDTH] * (depth - 1)):
        layers += [nn.Linear(fan_in, WIDTH), *([norm(WIDTH)] if norm else []), activation()]
    return scaled(
        nn.Sequential(*layers, nn.Linear(WIDTH, 10), *([last] if last else [])), gain, bias
    )


def cnn(activation, depth, gain=None, bias=None, norm=None):
    layers = [nn.Unflatten(1, (1, 8, 8))]
    for channels in (1, *[12] * (depth - 1)):
        convolution = nn.Conv2d(channels, 12, 3, padding=1)
        layers += [convolution, *([norm(12)] if norm else []), activation()]
    return scaled(nn.Sequential(*layers, nn.Flatten(), nn.Linear(12 * 64, 10)), gain, bias)


def scaled(model, gain, bias):
    for layer in [each for each in model if isinstance(each, nn.Linear | nn.Conv2d)][:-1]:
        if gain is not None:
            nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
            nn.init.zeros_(layer.bias)
        if bias is not None:
            nn.init.constant_(layer.bias, bias)
    return model


class Functional(nn.Module):
    """It calls its activation as a function."""

    def __init__(self, function, depth, **options):
        super().__init__()
        self.function = function
        self.layers = mlp(nn.Identity, depth, **options)[::2]

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = self.function(layer(x))
        return self.layers[-1](x)


class Residual(nn.Module):
    def __init__(self, depth, gated=False, norm=True, gain=None, scale=1.0):
        super().__init__()
        self.first, self.last = nn.Linear(64, WIDTH), nn.Linear(WIDTH, 10)
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False) if norm else nn.Identity()
        self.blocks = nn.ModuleList(
            nonlin.nn.FeedForward(WIDTH, WIDTH, "silu" if gated else "relu", gated)
            for _ in range(depth)
        )
        self.scale = nn.Parameter(torch.full((WIDTH,), scale))
        for weight in self.blocks.parameters() if gain else ():
            nn.init.normal_(weight, std=gain / WIDTH**0.5 if weight.ndim == 2 else 1e-6)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + self.scale * block(self.norm(x))
        return self.last(x)


def changed(model, name, change):
    with torch.no_grad():
        change(model.get_parameter(name))
    return model


def constant(model):
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.02)
    return model


def trained(model, lr=3e-3, steps=STEPS):
    accuracy(model, digits()[0], lr, steps)
    return model


def with_a_gap(x):
    return x.index_put((torch.arange(0, len(x), 9), torch.tensor(20)), torch.tensor(torch.nan))


HE = 2**0.5
RELU_IN_PLACE = functools.partial(nn.ReLU, inplace=True)
BUMP = nonlin.get("x / sqrt(1 + x**2)").module

# For each, the kind that has to be found, the network, and what is done to its data.
SICK = {
    "12 sigmoid layers": ("vanishing_gradient", lambda: mlp(nn.Sigmoid, 12)),
    "9 sigmoid calls": ("vanishing_gradient", lambda: Functional(torch.sigmoid, 9)),
    "8 sigmoid convolutions": ("vanishing_gradient", lambda: cnn(nn.Sigmoid, 8)),
    "24 tanh layers, torch's default": ("vanishing_gradient", lambda: mlp(nn.Tanh, 24)),
    "16 ReLU layers, torch's default": ("vanishing_gradient", lambda: mlp(nn.ReLU, 16)),
    "10 GELU layers, gain 0.3": ("vanishing_gradient", lambda: mlp(nn.GELU, 10, 0.3)),
    "12 ReLU layers, gain 4": ("exploding", lambda: mlp(nn.ReLU, 12, 4)),
    "8 SiLU layers, gain 7": ("exploding", lambda: mlp(nn.SiLU, 8, 7)),
    "6 ELU convolutions, gain 8": ("exploding", lambda: cnn(nn.ELU, 6, 8)),
    "16 residual blocks, no norm": ("exploding", lambda: Residual(16, norm=False, gain=2)),
    "48 BatchNorm layers": ("exploding", lambda: mlp(nn.ReLU, 48, HE, norm=nn.BatchNorm1d)),
    "ReLU, bias -3": ("dead_units", lambda: mlp(nn.ReLU, 3, bias=-3)),
    "ReLU in place, convolutions, bias -4": ("dead_units", lambda: cnn(RELU_IN_PLACE, 3, bias=-4)),
    "GELU calls, bias -8": ("dead_units", lambda: Functional(F.gelu, 3, bias=-8)),
    "ReLU after Adam at rate 0.5": ("dead_units", lambda: trained(mlp(nn.ReLU, 4), 0.5, 100)),
    "one BatchNorm's bias at -6": (
        "dead_units",
        lambda: changed(mlp(nn.ReLU, 3, norm=nn.BatchNorm1d), "4.bias", lambda p: p.fill_(-6)),
    ),
    "tanh, gain 15": ("saturation", lambda: mlp(nn.Tanh, 5, 15)),
    "sigmoid, gain 40": ("saturation", lambda: mlp(nn.Sigmoid, 4, 40)),
    "hardtanh convolutions, bias 6": ("saturation", lambda: cnn(nn.Hardtanh, 3, bias=6)),
    "a user's x / √(1 + x²), gain 20": ("saturation", lambda: mlp(BUMP, 5, 20)),
    "ReLU6, bias 12": ("saturation", lambda: mlp(nn.ReLU6, 3, bias=12)),
    "one layer's weights all zero": (
        "collapse",
        lambda: changed(mlp(nn.Tanh, 4), "2.weight", torch.Tensor.zero_),
    ),
    "every parameter 0.02": ("collapse", lambda: constant(mlp(nn.Tanh, 3))),
    "softplus, gain 0.1": ("collapse", lambda: mlp(nn.Softplus, 6, 0.1)),
    "inputs near 1000": ("input_scale", lambda: mlp(nn.Tanh, 3), lambda x: 100 * x + 1000),
    "pixels up to 255": ("input_scale", lambda: cnn(nn.ReLU, 3), lambda x: 96 * x + 78),
    "inputs near 1e-5": ("input_scale", lambda: mlp(nn.ReLU, 3), lambda x: 1e-5 * x),
    "one NaN weight": (
        "non_finite",
        lambda: changed(mlp(nn.ReLU, 4), "4.weight", lambda p: p[0, 0].fill_(torch.nan)),
    ),
    "NaN in the data": ("non_finite", lambda: mlp(nn.GELU, 3), with_a_gap),
    "squared ReLU overflows": ("non_finite", lambda: mlp(nonlin.relu2.module, 10, 2)),
}

HEALTHY = {
    "3 ReLU layers, torch's default": lambda: mlp(nn.ReLU, 3),
    "12 ReLU layers, He's": lambda: mlp(nn.ReLU, 12, HE),
    "8 GELU calls": lambda: Functional(F.gelu, 8, gain=1.53),
    "14 tanh layers, gain 1": lambda: mlp(nn.Tanh, 14, 1),
    "6 tanh layers, gain 5/3": lambda: mlp(nn.Tanh, 6, 5 / 3),
    "1 sigmoid layer": lambda: mlp(nn.Sigmoid, 1),
    "16 SELU layers": lambda: mlp(nn.SELU, 16, 1),
    "5 PReLU layers": lambda: mlp(lambda: nn.PReLU(WIDTH), 5, HE),
    "4 snake layers": lambda: mlp(nonlin.snake.module, 4),
    "8 BatchNorm layers": lambda: mlp(nn.ReLU, 8, norm=nn.BatchNorm1d),
    "8 LayerNorm layers, Mish": lambda: mlp(nn.Mish, 8, norm=nn.LayerNorm),
    "6 SwiGLU blocks": lambda: Residual(6, gated=True),
    "6 blocks with a layer scale of 1e-6": lambda: Residual(6, scale=1e-6),
    "3 convolutions, ReLU in place": lambda: cnn(RELU_IN_PLACE, 3),
    "4 convolutions, BatchNorm, ReLU6": lambda: cnn(nn.ReLU6, 4, norm=nn.BatchNorm2d),
    "5 ReLU layers, trained": lambda: trained(mlp(nn.ReLU, 5), 1e-2),
    "3 tanh layers, trained": lambda: trained(mlp(nn.Tanh, 3), 1e-2),
    "3 hardswish convolutions, trained": lambda: trained(cnn(nn.Hardswish, 3)),
}


def accuracy(model, x, lr=3e-3, steps=STEPS):
    """On held-out digits, after training with Adam."""
    y = digits()[1]
    optimiser = torch.optim.Adam(model.train().parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, steps)
    for rows in torch.randint(TRAINING_ROWS, (steps, 64)):
        optimiser.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        return (model(x[TRAINING_ROWS:]).argmax(1) == y[TRAINING_ROWS:]).float().mean().item()


def alarms(model, batches, loss=None):
    report = nonlin.diagnose(model, batches, loss)
    assert report.verdict != "not enough data"
    return [finding for finding in report.findings if finding.severity != "info"]


def planted(name, seed):
    """The sick network, its data, and its alarms."""
    _, make, spoil = (*SICK[name], torch.clone)[:3]
    torch.manual_seed(seed)
    model, x = make(), spoil(digits()[0])
    return model, x, alarms(model, x[:512].split(128))


def remedied(model, x, findings):
    """Run the first remedy, which is nonlin's own text, as a user would paste it."""
    names = {"nonlin": nonlin, "torch": torch, "model": model, "x": x}
    for finding in findings[:1]:
        exec(finding.remedy, names)
    return model, names["x"]


def kinds(findings):
    return ", ".join(dict.fromkeys(finding.kind for finding in findings))


def sick_rows(seeds):
    for name, (kind, *_) in SICK.items():
        runs = [planted(name, seed) for seed in range(seeds)]
        hits = sum(any(each.kind == kind for each in findings) for *_, findings in runs)
        model, x, findings = runs[0]
        before = accuracy(copy.deepcopy(model), x)
        yield [name, kind, hits, kinds(findings), before, accuracy(*remedied(model, x, findings))]


def healthy_rows(seeds):
    for name, make in HEALTHY.items():
        runs = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            runs.append(alarms(model := make(), digits()[0][:512].split(128)))
        found = kinds(itertools.chain(*runs))
        yield [name, sum(map(bool, runs)), found, accuracy(model, digits()[0])]


def held_out_rows(seeds):
    networks = runpy.run_path(str(Path(__file__).with_name("held_out_networks.py")))
    for label in ("SICK", "HEALTHY"):
        for name, make in networks[label].items():
            runs = []
            for seed in range(seeds):
                torch.manual_seed(seed)
                runs.append(alarms(*make()))
            yield [name, label.lower(), sum(map(bool, runs)), kinds(itertools.chain(*runs))]


def english(name, pieces):
    """Paragraphs of Python's own manual, of unequal lengths and so with padding."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")]
    texts = [each for each in paragraphs if len(each) > 150][::23][:pieces]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
    if "t5" in name:
        batch["decoder_input_ids"] = F.pad(batch["input_ids"][:, :-1], (1, 0))
        batch["decoder_attention_mask"] = batch["attention_mask"]
    return dict(batch)


def photographs(count):
    """Crops of scikit-learn's two photographs."""
    images = [torch.tensor(image).permute(2, 0, 1) for image in load_sample_images().images]
    corners = itertools.product((0, 200), (0, 400), images)
    crops = [image[:, top : top + 224, left : left + 224] for top, left, image in corners]
    return (torch.stack(crops[:count]) / 255 - 0.45) / 0.25


PRETRAINED = {
    "openai-community/gpt2": functools.partial(english, pieces=8),
    "distilbert/distilgpt2": functools.partial(english, pieces=8),
    "HuggingFaceTB/SmolLM2-135M-Instruct": functools.partial(english, pieces=8),
    "google-bert/bert-base-uncased": functools.partial(english, pieces=32),
    "google-t5/t5-small": functools.partial(english, pieces=8),
    "microsoft/resnet-50": lambda name: photographs(8),
    "google/vit-base-patch16-224": lambda name: photographs(2),
}


def pretrained_rows():
    from nonlin.loading.workload import load

    for name, data in PRETRAINED.items():
        report = nonlin.diagnose(load(name).model, [data(name)])
        judged = [layer for layer in report.layers if layer.enough_data]
        rectified = [layer for layer in judged if layer.dead is not None]
        worst = [max(getattr(each, share) for each in rectified) for share in ("silent", "dead")]
        yield [name, report.verdict, kinds(report.findings), len(judged), *worst]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-pretrained", action="store_true")
    options = parser.parse_args()
    sick, healthy = list(sick_rows(options.seeds)), list(healthy_rows(options.seeds))
    hits, false = sum(row[2] for row in sick), sum(row[1] for row in healthy)
    cured = sum(row[-1] >= LEARNED for row in sick)
    tables = [
        Table(
            f"Planted faults: {hits} hits in {len(sick) * options.seeds} runs",
            ["network", "fault", "hits", "found at seed 0", "accuracy", "after the remedy"],
            sick,
            [f"{cured} of {len(sick)} reach {LEARNED:.0%} after the remedy."],
        ),
        Table(
            f"Healthy networks: {false} false alarms in {len(healthy) * options.seeds} runs",
            ["network", "false alarms", "found", "accuracy"],
            healthy,
        ),
        Table(
            f"Held-out networks: alarms in {options.seeds} runs of each",
            ["network", "label", "alarms", "found"],
            list(held_out_rows(options.seeds)),
        ),
    ]
    if not options.no_pretrained:
        columns = ["model", "verdict", "found", "sites", "most silent", "most dead"]
        tables.append(Table("Pretrained models", columns, list(pretrained_rows())))
    print(Stacked(tables))


if __name__ == "__main__":
    main()
