"""Fit the polynomials of the kernels' expansions, and rewrite their table.

    python tools/fit_polynomials.py

Each fit minimises the largest weighted error, by Lawson's reweighted least squares.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.polynomial.polynomial import polysub, polyval, polyvander
from scipy import special

TABLE = Path(__file__).parents[1] / "src/nonlin/kernels/expansions/coefficients.py"
HEADER = '''"""Polynomial coefficients, constant term first, from tools/fit_polynomials.py.

Each name has its fits from the shortest, for 16-bit results, to the most accurate.
"""

# fmt: off
COEFFICIENTS: dict[str, tuple[tuple[float, ...], ...]] = {
'''

HALF_LN2 = 0.3467  # A little beyond, because the reduction itself rounds.


@dataclass(frozen=True)
class Fit:
    """`function` on an interval, with its first coefficient exact.

    `degrees` are those of each fit, shortest first: of a polynomial, or of a ratio of two.
    `tolerance` is the error in `function` that would move the final result by its own size.
    """

    name: str
    meaning: str
    function: Callable
    interval: tuple[float, float]
    first: float
    degrees: tuple[tuple[int, int], ...]
    tolerance: Callable | None = None


def erf_exponent(a):
    return -np.where(a < 1, np.log1p(-special.erf(a)), np.log(special.erfc(a))) / a


FITS = [
    Fit("exp", "exp(r)", np.exp, (-HALF_LN2, HALF_LN2), 1, ((3, 0), (5, 0), (6, 0))),
    Fit("expm1", "expm1(r) / r", special.exprel, (-HALF_LN2, HALF_LN2), 1, ((3, 0), (5, 0))),
    Fit("log", "log1p(f) / f", lambda f: np.log1p(f) / f, (-0.293, 0.415), 1, ((4, 0), (8, 0))),
    Fit("log1p", "log1p(e) / e", lambda e: np.log1p(e) / e, (0, 1), 1, ((4, 0), (8, 0))),
    Fit(
        "sin",
        "sin(r) / r, in r²",
        lambda s: np.sinc(np.sqrt(s) / np.pi),
        (0, 1.58**2),
        1,
        ((3, 0), (4, 0)),
    ),
    Fit(
        "atan",
        "atan(z) / z, in z²",
        lambda s: np.arctan(np.sqrt(s)) / np.sqrt(s),
        (0, 1),
        1,
        ((4, 0), (8, 0)),
    ),
    Fit(
        "sinh",
        "sinh(a) / a, in a²",
        lambda s: np.sinh(np.sqrt(s)) / np.sqrt(s),
        (0, 1),
        1,
        ((2, 0), (3, 0)),
    ),
    Fit(
        "erf",
        "-log(erfc(a)) / a",
        erf_exponent,
        (0, 4),
        2 / np.sqrt(np.pi),
        ((4, 0), (8, 0)),
        lambda a: special.erf(a) / (a * special.erfc(a)),
    ),
    Fit("erfc", "erfc(a) · exp(a²)", special.erfcx, (0, 10.1), 1, ((2, 3), (4, 5))),
]


def solve(fit, degrees):
    """The numerator, the denominator and the largest relative error."""
    low, high = fit.interval
    x = low + (high - low) * (1 - np.cos(np.pi * (np.arange(3000) + 0.5) / 3000)) / 2
    target = fit.function(x)
    tolerance = fit.tolerance(x) if fit.tolerance else target
    above, below = degrees
    basis = np.hstack([polyvander(x, above)[:, 1:], -target[:, None] * polyvander(x, below)[:, 1:]])
    emphasis, denominator = np.ones_like(x), [1.0]
    for _ in range(400):
        weights = np.sqrt(emphasis) / (tolerance * polyval(x, denominator))
        weighted = basis * weights[:, None]
        norms = np.linalg.norm(weighted, axis=0)
        solution = np.linalg.lstsq(weighted / norms, (target - fit.first) * weights)[0] / norms
        numerator, denominator = [fit.first, *solution[:above]], [1.0, *solution[above:]]
        errors = np.abs(polyval(x, numerator) / polyval(x, denominator) - target) / tolerance
        emphasis *= errors / np.dot(emphasis, errors)
    return numerator, denominator, errors.max()


def entry(name, polynomials):
    terms = (", ".join(f"{term:.10g}" for term in each) for each in polynomials)
    indents = {"initial_indent": " " * 8, "subsequent_indent": " " * 9}
    rows = "".join(textwrap.fill(f"({each}),", 100, **indents) + "\n" for each in terms)
    return f'    "{name}": (\n{rows}    ),\n'


def main():
    text = HEADER
    for fit in FITS:
        numerators, denominators, errors = zip(*(solve(fit, d) for d in fit.degrees), strict=True)
        low, high = fit.interval
        within = ", ".join(f"{error:.1e}" for error in errors)
        summary = f"{fit.meaning} on [{low:.3g}, {high:.3g}], within {within}"
        print(summary)
        text += f"    # {summary}\n" + entry(fit.name, numerators)
        if len(denominators[0]) > 1:
            # Stored as (denominator - numerator) / x, so that rounding errors partly cancel.
            excesses = [polysub(*pair)[1:] for pair in zip(denominators, numerators, strict=True)]
            text += entry(f"{fit.name} excess", excesses)
    TABLE.write_text(text + "}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
