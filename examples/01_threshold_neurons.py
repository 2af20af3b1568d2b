"""Threshold neurons as logic, the perceptron's limit, and a circuit that picks a winner."""

import torch
from common import main, spread

import nonlin

INPUTS = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
TRUTH = {"AND": [0, 0, 0, 1], "OR": [0, 1, 1, 1], "XOR": [0, 1, 1, 0]}
EXCITATION, INHIBITION = 1.2, 0.7


def wired_by_hand():
    both = nonlin.step(INPUTS.sum(1), threshold=2)
    either = nonlin.step(INPUTS.sum(1), threshold=1)
    return {"AND": both, "OR": either, "XOR": nonlin.step(either - both, threshold=1)}


def perceptron(truth, seeds, epochs):
    """Rosenblatt's rule. How many of the four cases each seed gets right after each epoch."""
    inputs, truth = torch.cat([INPUTS, torch.ones(4, 1)], 1), torch.tensor(truth)
    weights, right = torch.randn(seeds, 3), []
    for _ in range(epochs):
        for x, y in zip(inputs, truth, strict=True):
            weights += 0.5 * (y - nonlin.step(weights @ x))[:, None] * x
        right.append((nonlin.step(weights @ inputs.T) == truth).sum(1))
    return torch.stack(right).float()


def circuit(inputs, steps=1000):
    """The rates over time of ReLU units that excite themselves and share one inhibition."""
    rates = [torch.zeros_like(inputs)]
    for _ in range(steps):
        now = rates[-1]
        drive = inputs + EXCITATION * now - INHIBITION * now.sum(-1, keepdim=True)
        rates.append(now.lerp(nonlin.relu(drive), 0.1))
    return torch.stack(rates)


def measure(seeds=200, epochs=30):
    learning = {name: perceptron(truth, seeds, epochs) for name, truth in TRUTH.items()}
    inputs = torch.rand(seeds, 6) * torch.linspace(0.1, 2, seeds)[:, None]
    return wired_by_hand(), learning, inputs, circuit(inputs)


def report(result, figure):
    wired, learning, inputs, rates = result
    left, middle, right = figure.subplots(1, 3)
    for name, cases in learning.items():
        solved = f"{(cases[-1] == 4).sum()} of {cases.shape[1]} seeds"
        print(f"{name:3} wired: {wired[name].int().tolist()}; learned by {solved}")
        left.plot(range(1, len(cases) + 1), 100 * (cases == 4).float().mean(1), label=name)
    left.set(title="The perceptron", xlabel="epoch", ylabel="% of seeds with all four right")
    left.legend()

    strongest, winner = inputs.max(1)
    largest, chosen = rates[-1].max(1)
    is_alone = (rates[-1] > 1e-3 * largest[:, None]).sum(1) == 1
    print(f"Only the strongest unit stays active: {(is_alone & (chosen == winner)).sum()} seeds")
    print(f"Its rate over its input: {spread(largest / strongest, '.4f')}")
    middle.plot(rates[:300, -1], label=[f"input {each:.2f}" for each in inputs[-1]])
    middle.set(title="The circuit selects", xlabel="step", ylabel="rate")
    middle.legend()
    right.plot(strongest, largest, ".")
    right.set(title="and its answer is graded", xlabel="strongest input", ylabel="winner's rate")


if __name__ == "__main__":
    main(measure, report)
