"""Fitting a noisy curve: which networks underfit, and which fit the noise?"""

import torch
from common import main, paired, spread
from ensemble import perceptrons, train
from torch import nn

import nonlin

NOISE, POINTS = 0.3, 30
GRID = torch.linspace(-2, 2, 400)[:, None]
ACTIVATIONS = {
    "relu": nonlin.nn.ReLU(),
    "sigmoid": nonlin.nn.Sigmoid(),
    "relu, dropout": nn.Sequential(nonlin.nn.ReLU(), nonlin.nn.Dropout(0.2)),
    "gelu": nonlin.nn.GELU(),
    "silu": nonlin.nn.SiLU(),
    "swiglu": nonlin.nn.SwiGLU(layout="first"),
}


def curve(x):
    return torch.sin(3 * x) + x / 2


def fit(name, x, y, width, steps):
    gated = name == "swiglu"
    # A gated layer has two matrices, so this width keeps about the same number of parameters.
    width = round(width / 2**0.5) if gated else width
    model = perceptrons(len(x), [1, width, width, 1], ACTIVATIONS[name], gated=gated)
    # Without biases, every first-layer unit would bend at x = 0.
    nn.init.uniform_(model[0].bias, -2, 2)

    def error(x, y):
        return (model(x) - y).square().mean((1, 2))

    # The lower rate at the end keeps a passing spike in the loss from deciding the result.
    for rate, count in ((0.01, steps - steps // 5), (0.001, steps // 5)):
        train(torch.optim.Adam(model.parameters(), rate, fused=True), lambda: error(x, y), count)
    model.eval().requires_grad_(False)
    return {"training": error(x, y), "true": error(GRID, curve(GRID)), "curve": model(GRID)[0]}


def measure(seeds=12, width=64, steps=2000):
    x = torch.linspace(-2, 2, POINTS)[:, None].expand(seeds, -1, -1)
    y = curve(x) + NOISE * torch.randn(x.shape)
    return x[0], y[0], {name: fit(name, x, y, width, steps) for name in ACTIVATIONS}


def report(result, figure):
    x, y, fits = result
    print(f"Mean squared errors. The noise's variance is {NOISE**2:.2f}.")
    figure.set_figheight(5)
    panels = figure.subplots(2, 3, sharex=True, sharey=True).flat
    for axes, (name, each) in zip(panels, fits.items(), strict=True):
        lead = (
            "" if name == "relu" else f", minus relu's {paired(each['true'], fits['relu']['true'])}"
        )
        print(f"{name:14} training {spread(each['training'])}, true {spread(each['true'])}{lead}")
        axes.plot(x, y, "k.", GRID, curve(GRID), "k:", GRID, each["curve"], "C0")
        axes.set_title(name)
    figure.suptitle("The first seed's points, the true curve (dotted) and the fit")


if __name__ == "__main__":
    main(measure, report)
