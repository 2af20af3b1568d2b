"""Shazeer's eight feed-forward variants, at equal parameters, in a very small language model."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from common import main, paired, spread
from scipy.stats import spearmanr

import nonlin

# Log-perplexity after 65,536 steps, from GLU Variants Improve Transformer (arXiv 2002.05202).
PUBLISHED = {
    "geglu": 1.942,
    "swiglu": 1.944,
    "reglu": 1.953,
    "bilinear": 1.960,
    "glu": 1.982,
    "gelu": 1.983,
    "silu": 1.994,
    "relu": 1.997,
}


def measure(seeds=5, steps=300, width=48, layers=2, store=None):
    with tempfile.TemporaryDirectory() as folder:
        # Python's language reference. It repeats passages, which would leak into the test text.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        text = Path(folder, "reference.txt")
        text.write_text("\n\n".join(paragraphs), encoding="utf-8")
        sizes = {"seeds": seeds, "steps": steps, "width": width, "layers": layers}
        return nonlin.compare(text, activations=list(PUBLISHED), store=store, **sizes)


def report(comparison, figure):
    print(comparison)
    axes = figure.subplots()
    for entry in comparison.entries:
        print(f"{entry.name:9} {spread(entry.test_by_seed)} bits per character")
        published = [PUBLISHED[entry.name]] * comparison.seeds
        axes.plot(published, entry.test_by_seed, "o", label=entry.name)
    axes.set(xlabel="published log-perplexity", ylabel="bits per character here")
    axes.set_title("One point for each seed; lower is better")
    figure.legend(loc="outside right")

    scores = [(PUBLISHED[entry.name], entry.test) for entry in comparison.entries]
    print(f"Rank correlation with the published order: {spearmanr(scores).statistic:.2f}")
    by_name = {entry.name: entry.test_by_seed for entry in comparison.entries}
    better, worse = torch.tensor([by_name[name] for name in PUBLISHED]).chunk(2)
    print(f"The published best four minus the rest: {paired(better.mean(0), worse.mean(0))}")


if __name__ == "__main__":
    main(measure, report)
