"""The linear regions of a ReLU network with one input, counted exactly."""

import itertools

import torch
from common import main, spread

import nonlin

RANDOM_WIDTHS = (2, 8, 32)


def pieces(layers, low, high):
    """The ends of the network's linear pieces, and its output there. A layer is (weight, bias)."""
    # Each row has an x, then the layer's values there. Between two rows all of them are linear.
    rows = torch.tensor([[low, low], [high, high]], dtype=torch.float64)
    for index, (weight, bias) in enumerate(layers):
        values = nonlin.relu(rows[:, 1:]) if index else rows[:, 1:]
        rows = torch.cat([rows[:, :1], values @ weight.double() + bias], 1)
        if index < len(layers) - 1:
            rows = with_crossings(rows)
    x, y = rows.T
    slopes = y.diff() / x.diff()
    # A unit's kink does not reach the output if all the units that it feeds are off.
    bends = ~slopes[1:].isclose(slopes[:-1], rtol=1e-7, atol=0)
    keep = torch.tensor([True, *bends.tolist(), True])
    return x[keep], y[keep]


def with_crossings(rows):
    """Add a row wherever a unit crosses zero."""
    piece, unit = torch.where(rows[:-1, 1:] * rows[1:, 1:] < 0)
    start, end = rows[piece, unit + 1], rows[piece + 1, unit + 1]
    new = rows[piece].lerp(rows[piece + 1], (start / (start - end))[:, None])
    # Exactly zero, so that rounding does not create a tiny extra piece.
    new[range(len(new)), unit + 1] = 0
    rows = torch.cat([rows, new])
    rows = rows[rows[:, 0].argsort()]
    # Units that depend on a single active one may all cross at the same point.
    return rows[torch.tensor([True, *(rows[:, 0].diff() > 1e-9).tolist()])]


def sawtooth(depth):
    """Each layer of two units folds [0, 1] in half: 2 relu(x) - 4 relu(x - 0.5)."""
    copy, shift, fold = torch.ones(1, 2), torch.tensor([0, -0.5]), torch.tensor([[2.0], [-4.0]])
    return [(copy, shift), *[(fold @ copy, shift)] * (depth - 1), (fold, 0)]


def random_network(depth, width):
    return [
        (torch.randn(inputs, outputs) * nonlin.gain("relu") / inputs**0.5, torch.randn(outputs) / 2)
        for inputs, outputs in itertools.pairwise([1, *[width] * depth, 1])
    ]


def regions(layers, low=-100.0, high=100.0):
    return len(pieces(layers, low, high)[0]) - 1


def measure(seeds=20, depth=12):
    depths = range(1, depth + 1)
    counts = {"constructed, width 2": [[regions(sawtooth(each), 0.0, 1.0)] for each in depths]}
    for width in RANDOM_WIDTHS:
        counts[f"random, width {width}"] = [
            [regions(random_network(each, width)) for _ in range(seeds)] for each in depths
        ]
    return {name: torch.tensor(each) for name, each in counts.items()}


def report(result, figure):
    left, middle, right = figure.subplots(1, 3)
    left.plot(*pieces(sawtooth(4), 0.0, 1.0), ".-")
    left.set(title="Constructed: 4 layers of 2", xlabel="x")
    middle.plot(*pieces(random_network(4, 8), -3.0, 3.0), "C2.-")
    middle.set(title="Random: 4 layers of 8", xlabel="x")
    for name, counts in result.items():
        deepest = spread(counts[-1], ".1f") if counts.shape[1] > 1 else counts[-1].item()
        print(f"{name:21} {deepest} regions at depth {len(counts)}")
        right.semilogy(range(1, len(counts) + 1), counts.float().mean(1), ".-", label=name)
    right.set(xlabel="hidden layers", ylabel="linear regions, mean over seeds")
    right.legend(fontsize=8)


if __name__ == "__main__":
    main(measure, report)
