"""Tanh against Swish in a 6-(10-10)-3 classifier, and the landscapes of random networks."""

import itertools

import torch
from common import main, paired, spread
from ensemble import accuracy, cross_entropy, perceptrons, split, train
from sklearn.datasets import load_wine

import nonlin

RATES = (0.01, 0.02)
CHECKS = 20


def learning_curves(name, rate, seeds, steps):
    """(checks, seeds): the test accuracy on three wines, from their first six measurements."""
    x, y = load_wine(return_X_y=True)
    training, test = split(x[:, :6], y)
    model = perceptrons(seeds, [6, 10, 10, 3], nonlin.get(name).module())
    optimiser, scores = torch.optim.SGD(model.parameters(), rate), []
    for _ in range(CHECKS):
        train(optimiser, lambda: cross_entropy(model, *training, batch=10), steps // CHECKS)
        scores.append(accuracy(model, *test))
    return torch.stack(scores)


@torch.no_grad()
def landscapes(name, seeds, side):
    """The outputs of random six-layer networks on a square grid, with the same weights."""
    model = perceptrons(seeds, [2, *[16] * 6, 1], nonlin.get(name).module(), nonlin.gain("relu"))
    for linear in model[::2]:
        linear.bias.normal_(0, 0.5)
    line = torch.linspace(-4, 4, side)
    return model(torch.cartesian_prod(line, line)).view(seeds, side, side)


def roughness(z):
    """The RMS of second differences along both axes, divided by the output's std."""
    bends = [z.diff(2, dim).square().mean((1, 2)) for dim in (1, 2)]
    return sum(bends).sqrt() / z.std((1, 2))


def measure(seeds=30, steps=2000, side=128):
    keys = itertools.product(("tanh", "swish"), RATES)
    curves = {key: learning_curves(*key, seeds, steps) for key in keys}
    return steps, curves, {name: landscapes(name, seeds, side) for name in ("relu", "swish")}


def report(result, figure):
    steps, curves, surfaces = result
    left, *panels = figure.subplots(1, 3)
    taken = steps // CHECKS * torch.arange(1, CHECKS + 1)
    for (name, rate), scores in curves.items():
        early, final = spread(scores[0], ".1f"), spread(scores[-1], ".1f")
        print(f"{name:6} at {rate}: {early} after {taken[0]} steps, {final} after {taken[-1]}")
        style = ("C0" if name == "tanh" else "C1") + ("--" if rate == RATES[0] else "-")
        left.plot(taken, scores.mean(1), style, label=f"{name} at {rate}")
    left.set(xlabel="SGD steps", ylabel="test accuracy, %")
    left.legend()
    for rate in RATES:
        lead = paired(curves["swish", rate][-1], curves["tanh", rate][-1], "+.1f")
        print(f"swish - tanh at {rate}: {lead}")

    for axes, (name, z) in zip(panels, surfaces.items(), strict=True):
        print(f"{name:6} roughness {spread(roughness(z), '.4f')}")
        levels = z[0].quantile(torch.linspace(0.02, 0.98, 20)).unique()
        axes.contour(z[0], levels, colors="C0", linestyles="-", linewidths=1, extent=(-4, 4, -4, 4))
        axes.set(title=f"A random {name} network", aspect="equal")
    ratio = roughness(surfaces["relu"]) / roughness(surfaces["swish"])
    print(f"relu over swish: {spread(ratio, '.2f')}, least {ratio.min():.2f}")


if __name__ == "__main__":
    main(measure, report)
