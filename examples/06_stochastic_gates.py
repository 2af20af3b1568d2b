"""Keeping x with probability Φ(x) gives GELU on average, and with probability σ(x) SiLU."""

import torch
from common import main, spread

import nonlin

X = torch.linspace(-4, 4, 81)
GATES = {"normal": nonlin.gelu, "logistic": nonlin.silu}


def averages(gate, counts):
    """For each count, the mean of that many new draws at every x."""
    return torch.stack([nonlin.stochastic_gate(X.expand(n, -1), gate).mean(0) for n in counts])


def measure(seeds=10, draws=100_000):
    counts = [draws // 10**power for power in reversed(range(len(str(draws))))]
    means = {gate: torch.stack([averages(gate, counts) for _ in range(seeds)]) for gate in GATES}
    return counts, means


def rms(errors):
    return errors.square().mean(-1).sqrt()


def report(result, figure):
    counts, means = result
    *panels, right = figure.subplots(1, 3)
    for axes, (gate, function) in zip(panels, GATES.items(), strict=True):
        exact, some = function(X), len(counts) // 2 - 1
        axes.plot(X, means[gate][0, some], ".", color="grey", label=f"mean of {counts[some]} draws")
        axes.plot(X, exact, f"C{list(GATES).index(gate)}", label=function.name)
        axes.set(title=f"The {gate} gate", xlabel="x")
        axes.legend()

        # A draw is x or 0, so its variance is x f(x) - f(x)².
        expected = ((X * exact - exact**2).mean() / torch.tensor(counts)).sqrt()
        errors = rms(means[gate] - exact)
        right.loglog(counts, errors.mean(0), "o", label=f"{gate} gate against {function.name}")
        right.loglog(counts, expected, "k:")
        print(f"{gate} gate, {counts[-1]} draws: sampling error {expected[-1]:.5f}")
        for other in GATES.values():
            print(f"  from {other.name}: {spread(rms(means[gate][:, -1] - other(X)), '.5f')}")
    right.set(title="Dotted: sampling error alone", xlabel="draws", ylabel="RMS distance")
    right.legend()


if __name__ == "__main__":
    main(measure, report)
