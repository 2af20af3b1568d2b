"""Finding a function's extremes, jumps and undefined regions by sampling and refinement."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

type Curve = Callable[[np.ndarray], np.ndarray]

NEAR, FAR = 32, 1e12
_CORE = np.linspace(-NEAR, NEAR, 2**14 + 1)
_TAIL = np.geomspace(NEAR, FAR, 2048)[1:]
_GRID = np.concatenate([-_TAIL[::-1], _CORE, _TAIL])
# One row for each decade, for functions that oscillate faster towards 0, such as sin(1 / x).
_NEAR_ZERO = np.outer([1e-3, 1e-4, 1e-5], np.geomspace([-1, 1], [-10, 10], 256))
# Each round of refinement splits an interval into 64, so seven rounds approach float64's precision.
_CUTS, _ROUNDS, _CANDIDATES = np.linspace(0, 1, 65), 7, 48
_MAX_LISTED = 3


@dataclass(frozen=True)
class Extreme:
    """A bound, which is infinite if there is none. `reached` is False if it is only a limit."""

    value: float
    where: str = ""
    reached: bool = False


def highest(f: Curve) -> Extreme:
    """The least upper bound where f is defined, and NaN if that is nowhere."""
    y = f(_GRID)
    if np.isnan(y).all():
        return Extreme(math.nan)
    y = _nan_to_minus_inf(y)
    outwards = [y[np.abs(_GRID) <= reach].max() for reach in (1e6, 1e9, FAR)]
    inwards = np.maximum.accumulate(_nan_to_minus_inf(f(_NEAR_ZERO)).max(1)).clip(min=y.max())
    places, history = _refine_peaks(f, y)
    # Far from 0 an interval holds many oscillations, so refinement may gain a little by chance.
    is_reliable = (np.abs(places) <= 1e3) | (history[-1] > 1e3 + history[0].clip(min=0))
    if any(_keeps_rising(*each).any() for each in (outwards, inwards, history[::3, is_reliable])):
        return Extreme(math.inf)

    top = float(max(y.max(), history[-1].max()))
    is_top = y >= _just_under(top)
    if is_top[0] or is_top[-1] or (is_top[1:] & is_top[:-1]).any():
        return _flat_top(f, top, is_top)
    tops = sorted(
        places[history[-1] >= top - 1e-9 * abs(top)], key=lambda x: _by_distance(_rounded(x))
    )
    best = list(map(_rounded, tops))
    if abs(best[0]) > 1e6:
        return Extreme(top, "far from 0")
    # Next to a jump or an undefined point, the bound differs from the value at the point itself.
    heights = f(np.array([best[0], tops[0] - 1e-9, tops[0] + 1e-9]))
    at, before, after = np.isclose(heights, top, rtol=1e-4, atol=1e-5)
    reached = bool(at or (before and after and not np.isnan(heights[0])))
    return Extreme(_snap_to_zero(f, top), f"{'at' if reached else 'near'} {_listed(best)}", reached)


def lowest(f: Curve) -> Extreme:
    opposite = highest(lambda x: -f(x))
    return Extreme(0.0 - opposite.value, opposite.where, opposite.reached)


def undefined(f: Curve) -> str | None:
    """Where f gives NaN, if anywhere."""
    return _region(lambda x: np.isnan(f(x))) or None


def jumps(f: Curve) -> str | None:
    """Where f jumps by more than a millionth within ±NEAR, if anywhere. A pole counts as a jump."""
    y = np.clip(f(_CORE), -1e300, 1e300)
    roughness = np.abs(np.diff(y, 3)) / (1 + np.minimum(np.abs(y[:-3]), np.abs(y[3:])))
    cells = 1 + np.argsort(-np.nan_to_num(roughness))[: 8 * _CANDIDATES]
    start, end, sizes = _CORE[cells], _CORE[cells + 1], []
    rows = np.arange(len(cells))
    for _ in range(_ROUNDS - 1):
        x = _subdivide(start, end)
        values = np.clip(f(x), -1e300, 1e300)
        steps = np.diff(values)
        gaps = np.nan_to_num(np.abs(steps - np.median(steps, axis=1, keepdims=True)))
        at = gaps.argmax(1)
        start, end = x[rows, at], x[rows, at + 1]
        sizes.append(gaps[rows, at])
    persists = (sizes[-1] > 0.9 * sizes[-2]) & (sizes[-1] > 1e-6 * (1 + np.abs(values).min(1)))
    places = sorted(set(map(_rounded, start[persists])), key=_by_distance)
    return _listed(places) if places else None


def _nan_to_minus_inf(y: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(y), -np.inf, y)


def _keeps_rising(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    """Whether maxima at three evenly spaced scales diverge. Even a logarithm rises at each."""
    with np.errstate(invalid="ignore", over="ignore"):
        before, after = second - first, third - second
        least = 1e-3 * np.abs(second).clip(min=1)
        rises = (before > least) & (after > least) & (after > before / 4)
    return rises | (third == np.inf)


def _subdivide(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    return start[:, None] + (end - start)[:, None] * _CUTS


def _refine_peaks(f: Curve, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the highest peaks, and their heights after each round of refinement."""
    left, middle, right = y[:-2], y[1:-1], y[2:]
    peaks = 1 + np.flatnonzero((middle > left) & (middle >= right))
    peaks = peaks[np.argsort(-y[peaks], kind="stable")]
    near = peaks[np.abs(_GRID[peaks]) <= NEAR]
    chosen = np.array([y.argmax(), *near[:_CANDIDATES], *peaks[:_CANDIDATES]])
    start, end = _GRID.take(chosen - 1, mode="clip"), _GRID.take(chosen + 1, mode="clip")
    places, history = _GRID[chosen], [y[chosen]]
    rows = np.arange(len(chosen))
    for _ in range(_ROUNDS):
        x = _subdivide(start, end)
        heights = _nan_to_minus_inf(f(x))
        at = heights.argmax(1)
        places = np.where(heights[rows, at] > history[-1], x[rows, at], places)
        history.append(np.maximum(heights[rows, at], history[-1]))
        start, end = x[rows, (at - 1).clip(min=0)], x[rows, (at + 1).clip(max=len(_CUTS) - 1)]
    return places, np.array(history[1:])


def _flat_top(f: Curve, top: float, is_top: np.ndarray) -> Extreme:
    """Distinguish a true plateau, like ReLU's, from a limit that float64 rounds to (sigmoid)."""
    below = np.flatnonzero(~is_top)
    if not len(below):
        return Extreme(top, "everywhere", True)

    def is_limit(last: int, inwards: int) -> bool:
        """Just before a limit is rounded to, the function is still very close to it."""
        edge = _edge(lambda x: f(x) >= _just_under(top), last, last + inwards)
        gap = top - f(np.array([edge + inwards * 1e-3 * max(abs(edge), 0.1)]))[0]
        return abs(edge) > 1e6 or 0 < gap <= 1e-11 * abs(top) + 1e-100

    left = is_top[0] and is_limit(int(below[0]) - 1, 1)
    right = is_top[-1] and is_limit(int(below[-1]) + 1, -1)
    start, end = _GRID[below[0]] if left else -FAR, _GRID[below[-1]] if right else FAR
    if plateau := _region(lambda x: (f(x) >= _just_under(top)) & (start <= x) & (x <= end)):
        return Extreme(top, f"for {plateau}".replace("for x =", "at x ="), True)
    return Extreme(
        _snap_to_zero(f, top), f"as x → {'±∞' if left and right else '-∞' if left else '∞'}"
    )


def _just_under(top: float) -> float:
    return top - 1e-15 * abs(top) if math.isfinite(top) else top


def _region(holds: Curve) -> str:
    """Where a condition holds, such as "x < 0 or 1 ≤ x ≤ 2"."""
    inside = holds(_GRID)
    if inside.all():
        return "every x"
    starts, ends = np.flatnonzero(np.diff(inside, prepend=False, append=False)).reshape(-1, 2).T
    distance = np.abs(np.clip(0, _GRID[starts], _GRID[ends - 1]))
    shown = np.sort(np.argsort(distance, kind="stable")[:_MAX_LISTED])
    text = " or ".join(_interval(holds, starts[run], ends[run] - 1) for run in shown)
    return text + ", and elsewhere" * (len(starts) > _MAX_LISTED)


def _interval(holds: Curve, first: int, last: int) -> str:
    low = _edge(holds, first, first - 1) if first else None
    high = _edge(holds, last, last + 1) if last + 1 < len(_GRID) else None
    if low is not None and low == high:
        return f"x = {low:.4g}"
    lower, upper = (
        "" if edge is None else "<≤"[int(holds(np.array([edge]))[0])] for edge in (low, high)
    )
    if high is None:
        return f"x {'≥' if lower == '≤' else '>'} {low:.4g}"
    return f"x {upper} {high:.4g}" if low is None else f"{low:.4g} {lower} x {upper} {high:.4g}"


def _edge(holds: Curve, inside: int, outside: int) -> float:
    start, end = _GRID[[inside]], _GRID[[outside]]
    for _ in range(4):
        x = _subdivide(start, end)[0]
        at = max(int(holds(x).argmin()), 1)
        start, end = x[[at - 1]], x[[at]]
    return _rounded(start[0])


def _rounded(x: float) -> float:
    """The position of a smooth peak is known only to half of float64's digits."""
    return round(float(x), 6) + 0.0


def _snap_to_zero(f: Curve, value: float) -> float:
    """Round a tiny bound to 0, since samples only approach a bound of 0."""
    usual = np.nan_to_num(np.abs(f(np.array([-1.1, -0.6, 0.6, 1.1]))), posinf=0).max()
    return 0.0 if abs(value) < 1e-11 * min(10 * usual, 1) else value


def _by_distance(x: float) -> tuple[float, float]:
    return abs(x), x


def _listed(places: list[float]) -> str:
    texts = list(dict.fromkeys(f"{x:.4g}" for x in places))
    shown = sorted(texts[:_MAX_LISTED], key=float)
    return f"x = {', '.join(shown)}" + " and elsewhere" * (len(texts) > _MAX_LISTED)
