"""Each script of examples/ runs at a small size, and what does not depend on size holds there."""

import importlib
import itertools
import math
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from matplotlib.image import imread
from scipy.special import expit, ndtr

pytestmark = pytest.mark.cpu_only

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = {int(file.name[:2]): file.stem for file in EXAMPLES.glob("[0-9]*.py")}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: importlib.import_module(SCRIPTS.get(name, name))


@pytest.fixture
def run(load, monkeypatch, tmp_path):
    """Run a script through its command line, and return what it measured."""

    def run(number, **options):
        script, results = load(number), []

        def report(result, figure):
            results.append(result)
            script.report(result, figure)

        flags = [f"--{name}={value}" for name, value in options.items()]
        monkeypatch.setattr(sys, "argv", [script.__file__, *flags, f"--out={tmp_path}"])
        script.main(script.measure, report)
        assert imread(tmp_path / f"{SCRIPTS[number]}.png")[..., :3].std() > 0.05
        return results[0]

    return run


def test_the_page_gives_every_script_and_its_plot():
    page = (EXAMPLES.parent / "docs" / "experiments.md").read_text(encoding="utf-8")
    assert sorted(SCRIPTS) == list(range(1, 11))
    for name in SCRIPTS.values():
        assert f"python examples/{name}.py" in page
        assert f"(experiments/{name}.png)" in page


def test_a_size_of_zero_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run(1, seeds=0)
    assert "--seeds: must be at least 1" in capsys.readouterr().err


def test_each_network_of_an_ensemble_gets_the_gradient_that_it_would_alone(load):
    model = load("ensemble").perceptrons(3, [4, 5, 2], torch.nn.Tanh())
    x = torch.randn(7, 4)
    model(x).square().sum().backward()
    for index in range(3):
        first, last = (model[i].weight[index].detach().requires_grad_() for i in (0, 2))
        F.linear(F.linear(x, first.T).tanh(), last.T).square().sum().backward()
        torch.testing.assert_close(model[0].weight.grad[index], first.grad)


def test_threshold_neurons(run):
    wired, learning, inputs, rates = run(1, seeds=10)
    for name, operation in (("AND", int.__and__), ("OR", int.__or__), ("XOR", int.__xor__)):
        assert wired[name].tolist() == [operation(a, b) for a in (0, 1) for b in (0, 1)]
    assert learning["AND"][-1].min() == learning["OR"][-1].min() == 4
    assert learning["XOR"].max() < 4
    # Alone, the winner settles where r = input + (1.2 - 0.7) r.
    expected = 2 * inputs * F.one_hot(inputs.argmax(1), 6)
    torch.testing.assert_close(rates[-1], expected, atol=1e-4, rtol=0)


def test_vanishing_gradients(run):
    norms, scores = run(2, seeds=2, depth=4, steps=30)
    assert norms["sigmoid", "default"][:, 0].max() < 0.25**3
    assert (norms["relu", "gain"].log().abs() < math.log(2)).all()
    assert scores["relu", "gain"][1].min() > 50 > scores["sigmoid", "default"][1].max()


def test_dying_relus(run):
    result = run(3, seeds=2, depth=6, steps=25)
    slow, *_, fast = result["relu", 6]
    assert fast["silent"].min() > slow["silent"].max() + 20
    assert (result["elu", 2][0]["mean"].abs() < result["relu", 2][0]["mean"]).all()


def test_self_normalisation(run):
    result = run(4, seeds=4, width=128)
    variance, mean = result["selu"][-1].mean(1)
    assert abs(mean) < 0.1 and abs(variance - 1) < 0.2
    assert result["elu"][-1, 0].max() < 0.1
    assert (result["relu, layer_norm"] - torch.tensor([[1], [0]])).abs().max() < 1e-3


def test_linear_regions(run):
    counts = run(5, seeds=2, depth=8)
    assert counts["constructed, width 2"].flatten().tolist() == [2**n for n in range(1, 9)]
    assert counts["random, width 2"].max() < 32


def regions_in_fractions(layers, low, high):
    """Splits intervals, on each of which a unit is (slope, offset), with no rounding at all."""
    spans = [(Fraction(low), Fraction(high), [(Fraction(1), Fraction(0))])]
    for index, (weight, bias) in enumerate(layers):
        columns = [[*map(Fraction, column)] for column in weight.T.tolist()]
        before, spans = spans, []
        for start, end, inputs in before:
            slopes, offsets = zip(*inputs, strict=True)
            units = [
                (sum(map(Fraction.__mul__, w, slopes)), sum(map(Fraction.__mul__, w, offsets), b))
                for w, b in zip(columns, map(Fraction, bias.tolist()), strict=True)
            ]
            if index == len(layers) - 1:
                spans.append(units[0])
                continue
            cuts = {-b / a for a, b in units if a and start < -b / a < end}
            for left, right in itertools.pairwise(sorted({start, end, *cuts})):
                middle = (left + right) / 2
                spans.append(
                    (left, right, [(a, b) if a * middle + b > 0 else (0, 0) for a, b in units])
                )
    return len(list(itertools.groupby(spans)))


@pytest.mark.parametrize(("depth", "width"), [(1, 8), (4, 2), (6, 3), (5, 8)])
def test_regions_are_counted_as_in_exact_arithmetic(load, depth, width):
    script = load(5)
    for _ in range(5):
        layers = script.random_network(depth, width)
        assert script.regions(layers) == regions_in_fractions(layers, -100, 100)


def test_stochastic_gates(run):
    counts, means = run(6, seeds=2, draws=10_000)
    x = torch.linspace(-4, 4, 81)
    for gate, chance in (("normal", ndtr), ("logistic", expit)):
        p = torch.from_numpy(chance(x.numpy()))
        # Five standard errors, and two draws for the tails, where the count is far from normal.
        bound = x.abs() * (5 * (p * (1 - p) / counts[-1]).sqrt() + 2 / counts[-1])
        assert ((means[gate][:, -1] - x * p).abs() <= bound).all()


def test_noisy_curve(run):
    _, y, fits = run(7, seeds=2, width=32, steps=200)
    assert fits["relu"]["training"].mean() < 0.3**2
    assert all(each["true"].max() < y.var() for each in fits.values())


def test_tanh_and_swish(run, load):
    _, curves, surfaces = run(8, seeds=3, steps=400, side=48)
    assert all(scores[-1].mean() > 70 for scores in curves.values())
    roughness = load(8).roughness
    assert (roughness(surfaces["relu"]) > roughness(surfaces["swish"])).all()


def test_feed_forward_variants(run):
    comparison = run(9, seeds=2, steps=4, width=16, layers=1)
    assert len(comparison.entries) == 8
    sizes = [entry.parameters for entry in comparison.entries]
    assert max(sizes) < 1.01 * min(sizes)
    # Guessing evenly among the printable ASCII characters costs more.
    assert all(entry.test < math.log2(95) for entry in comparison.entries)


def test_searched_activations(run):
    comparison, search = run(10, seeds=2, steps=30, width=16, candidates=8)
    assert len(comparison.entries) == 5
    assert len(search.candidates) == 8 and set(search.formulas) <= set(search.candidates)
    assert all(entry.test > 0.6 for entry in [*comparison.entries, search.entries[0]])
