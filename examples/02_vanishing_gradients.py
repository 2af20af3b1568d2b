"""Gradients by depth for sigmoid, tanh and ReLU, and how initialisation or pretraining helps."""

import itertools

import torch
from common import main, spread
from ensemble import Linear, accuracy, cross_entropy, digits, perceptrons, train
from torch import nn

import nonlin

NAMES = ("sigmoid", "tanh", "relu")
STARTS = ("default", "gain", "pretrained")
RATES = torch.tensor([0.003, 0.01, 0.03, 0.1, 0.3])
WIDTH = 32


def gradients(name, start, depth, x):
    """The gradient's norm at each layer of a new network, divided by that at the last."""
    model = nn.Sequential()
    for inputs in [64] + [WIDTH] * (depth - 1):
        model.extend([nn.Linear(inputs, WIDTH), nonlin.get(name).module()])
    model.append(nn.Linear(WIDTH, 10))
    if start == "gain":
        nonlin.init_(model)
    norms = torch.tensor([each.gradient_norm for each in nonlin.diagnose(model, [x]).layers])
    return norms / norms[-1]


def pretrain(model, x, steps):
    """Teach each hidden layer in turn to encode the one below, as an autoencoder."""
    networks = len(model[0].weight)
    x = x.expand(networks, -1, -1)
    for index in range(0, len(model) - 1, 2):
        encoder = model[index : index + 2]
        coder = nn.Sequential(encoder, Linear(networks, WIDTH, x.shape[-1]))

        def loss(coder=coder, x=x):
            batch = x[:, torch.randint(x.shape[1], (32,))]
            return (coder(batch) - batch).square().mean((1, 2))

        train(torch.optim.Adam(coder.parameters(), 0.03, fused=True), loss, steps)
        x = encoder(x).detach()


def trained(name, start, seeds, depth, steps, data):
    """Each seed's test accuracy, at the rate that does best on the training rows."""
    training, test = data
    # torch.nn.Linear draws weights of variance 1 / (3 fan_in).
    gain = nonlin.gain(name) if start == "gain" else 3**-0.5
    widths = [64, *[WIDTH] * depth, 10]
    model = perceptrons(len(RATES) * seeds, widths, nonlin.get(name).module(), gain)
    if start == "pretrained":
        pretrain(model, training[0], steps // 2)
    # Under SGD, scaling a network's loss sets its learning rate.
    rates = RATES.repeat_interleave(seeds)
    optimiser = torch.optim.SGD(model.parameters(), 1, momentum=0.9, fused=True)
    train(optimiser, lambda: rates * cross_entropy(model, *training), steps)
    best = accuracy(model, *training).view(-1, seeds).mean(1).argmax()
    return RATES[best], accuracy(model, *test).view(-1, seeds)[best]


def measure(seeds=5, depth=8, steps=400):
    data, norms, scores = digits(), {}, {}
    for key in itertools.product(NAMES, STARTS):
        scores[key] = trained(*key, seeds, depth, steps, data)
        if key[1] != "pretrained":
            batch = data[0][0][:256]
            norms[key] = torch.stack([gradients(*key, depth, batch) for _ in range(seeds)])
    return norms, scores


def report(result, figure):
    norms, scores = result
    left, right = figure.subplots(1, 2)
    for (name, start), each in norms.items():
        depth = each.shape[1]
        print(f"{name:8}{start:11}factor per layer {spread(each[:, 0] ** (1 / (depth - 1)))}")
        style = f"C{NAMES.index(name)}{'--' if start == 'default' else '-'}"
        left.semilogy(
            range(1, depth + 1), each.log().mean(0).exp(), style, label=f"{name}, {start}"
        )
    left.set(title="Before training", xlabel="layer", ylabel="gradient over the last layer's")
    left.legend()
    for (name, start), (rate, each) in scores.items():
        print(f"{name:8}{start:11}accuracy {spread(each, '.1f')} at rate {rate:.3f}")
        right.plot(each, [f"{name}, {start}"] * len(each), f"C{NAMES.index(name)}o", alpha=0.6)
    right.set(title="After training, each seed", xlabel="test accuracy, %")
    right.invert_yaxis()


if __name__ == "__main__":
    main(measure, report)
