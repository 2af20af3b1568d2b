"""SELU keeps mean 0 and variance 1 through 50 layers. LayerNorm does so by construction."""

import torch
from common import main, spread

import nonlin

# The function after each matrix product, and the weights' standard deviation times √fan_in.
LAYERS = {
    "selu": (nonlin.selu, 1.0),
    "selu, weights × √2": (nonlin.selu, 2**0.5),
    "elu": (nonlin.elu, 1.0),
    "relu, weights × √2": (nonlin.relu, nonlin.gain("relu")),
    "relu, layer_norm": (lambda x: nonlin.layer_norm(nonlin.relu(x), x.shape[-1:]), 1.0),
}


def measure(seeds=10, depth=50, width=256):
    """For each kind, (depth, 2, seeds): the variance and the mean over all units and rows."""
    # The inputs start off target, with mean 0.5 and variance 4.
    signals = dict.fromkeys(LAYERS, 0.5 + 2 * torch.randn(seeds, 64, width))
    moments = {name: [] for name in LAYERS}
    for _ in range(depth):
        weights = torch.randn(seeds, width, width) / width**0.5
        for name, (function, gain) in LAYERS.items():
            signals[name] = function(gain * signals[name] @ weights)
            moments[name].append(torch.stack(torch.var_mean(signals[name], (1, 2))))
    return {name: torch.stack(each) for name, each in moments.items()}


def report(result, figure):
    left, right = figure.subplots(1, 2)
    for name, moments in result.items():
        variance, mean = moments.unbind(1)
        print(f"{name:20} mean {spread(mean[-1])}, variance {spread(variance[-1], '.4g')}")
        layers = range(1, len(mean) + 1)
        for axes, values in ((left, mean), (right, variance)):
            axes.plot(layers, values.mean(1), label=name)
            axes.fill_between(layers, *values.aminmax(dim=1), alpha=0.15)
    left.set(xlabel="layer", ylabel="mean", ylim=(-0.3, 3))
    right.set(xlabel="layer", ylabel="variance", yscale="log")
    figure.suptitle("Bands span all seeds")
    figure.legend(*left.get_legend_handles_labels(), loc="outside right")


if __name__ == "__main__":
    main(measure, report)
