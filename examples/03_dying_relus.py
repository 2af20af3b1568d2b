"""Dying ReLUs against learning rate and depth, beside Leaky ReLU, PReLU and ELU."""

import itertools

import torch
from common import main, spread
from ensemble import accuracy, cross_entropy, digits, perceptrons, train

import nonlin.health

RATES = (0.003, 0.01, 0.03, 0.1)


def activations(seeds):
    # PReLU is a leaky ReLU that learns its slope: here one for each network and layer.
    prelu = nonlin.leaky_relu.module(
        negative_slope=0.25, learn="negative_slope", channels=seeds, dim=0
    )
    fixed = {name: nonlin.get(name).module() for name in ("relu", "leaky_relu", "elu")}
    return fixed | {"prelu": prelu}


@torch.no_grad()
def hidden_units(model, x):
    """For each network: the % of units whose input is never positive, and their mean output."""
    silent, means = [], []
    for linear, activation in zip(model[:-1:2], model[1::2], strict=True):
        pre_activation = linear(x)
        x = activation(pre_activation)
        silent.append(pre_activation.amax(1) <= 0)
        means.append(x.mean(1))
    return 100 * torch.cat(silent, 1).float().mean(1), torch.cat(means, 1).mean(1)


def trained(activation, depth, rate, seeds, steps, data):
    training, test = data
    model = perceptrons(seeds, [64, *[32] * depth, 10], activation, nonlin.gain("relu"))
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    train(optimiser, lambda: cross_entropy(model, *training), steps)
    silent, mean = hidden_units(model, training[0])
    return {"silent": silent, "accuracy": accuracy(model, *test), "mean": mean}


def measure(seeds=8, depth=8, steps=250):
    data = digits()
    return {
        (name, layers): [trained(activation, layers, rate, seeds, steps, data) for rate in RATES]
        for (name, activation), layers in itertools.product(activations(seeds).items(), (2, depth))
    }


def report(result, figure):
    labels = {"silent": "units never positive, %", "accuracy": "test accuracy, %"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        print(f"{label}, at rates {RATES}")
        for index, ((name, depth), runs) in enumerate(result.items()):
            print(f"  {name:11}{depth} layers", *(spread(r[key], "5.1f") for r in runs), sep="   ")
            std, mean = torch.std_mean(torch.stack([run[key] for run in runs]), 1)
            style = f"C{index // 2}{'--' if depth == 2 else '-'}"
            axes.errorbar(RATES, mean, std, fmt=style, capsize=2, label=f"{name}, {depth} layers")
        axes.set(xscale="log", xlabel="Adam's learning rate", ylabel=label)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right")

    for name in ("relu", "elu"):
        exact, measured = nonlin.health.moments(name).mean, spread(result[name, 2][0]["mean"])
        print(f"Mean of {name}: {exact:.3f} on normal inputs, {measured} after training")


if __name__ == "__main__":
    main(measure, report)
