"""Each primitive in terms of what a vector unit does natively, once for every back end."""

from collections.abc import Callable, Collection, Iterable

from nonlin.formula.graph import ZERO, Node, rebuild
from nonlin.formula.rewrites import split_factor
from nonlin.kernels.expansions import exponential, gaussian, logarithmic, random, trigonometric
from nonlin.kernels.expansions.elements import (
    Precision,
    at_least,
    larger,
    peel_factor,
    sign,
    smaller,
)

EXPANSIONS: dict[str, Callable[..., Node]] = {
    "exp": exponential.exp,
    "decay": exponential.decay,
    "expm1": exponential.expm1,
    "negative_expm1": exponential.negative_expm1,
    "sigmoid": exponential.sigmoid,
    "times_sigmoid": exponential.times_sigmoid,
    "bell": exponential.bell,
    "sigmoid_plus_slope": exponential.sigmoid_plus_slope,
    "tanh": exponential.tanh,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "log1pexp": exponential.log1pexp,
    "mish_gate": exponential.mish_gate,
    "times_mish_gate": exponential.times_mish_gate,
    "mish_slope": exponential.mish_slope,
    "gauss": gaussian.gauss,
    "erfc": gaussian.erfc,
    "times_half_erfc": gaussian.times_half_erfc,
    "erfc_plus_slope": gaussian.erfc_plus_slope,
    "erf": gaussian.erf,
    "log": logarithmic.log,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "pow": logarithmic.power,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "atan": trigonometric.atan,
    "noise": lambda _, *operands: random.noise(*operands),
    "sign": lambda _, u: sign(u),
    "relu": lambda _, u: at_least(u, 0),
    "confine": lambda _, u, low, high: smaller(larger(u, low), high),
    **dict.fromkeys(("maximum", "clamp_min"), lambda _, a, b: larger(a, b)),
    **dict.fromkeys(("minimum", "clamp_max"), lambda _, a, b: smaller(a, b)),
    "detach": lambda _, u: u,
}

_SELF_GATED: dict[tuple[float, str], str] = {
    (1, "sigmoid"): "times_sigmoid",
    (1, "mish_gate"): "times_mish_gate",
    (0.5, "erfc"): "times_half_erfc",
}


def expand(
    roots: Iterable[Node], precision: Precision, native: Collection[str] = ()
) -> tuple[Node, ...]:
    """Expand every primitive but those that the back end has as `native` operations."""

    def rule(node: Node) -> Node:
        expansion = None if node.op in native else EXPANSIONS.get(node.op)
        return expansion(precision, *node.args) if expansion else node

    return rebuild(rebuild(roots, _self_gated), rule)


def _self_gated(node: Node) -> Node:
    """v · gate(c · v) needs no guard against ∞ · 0, since the gate clamps v anyway."""
    match node:
        case Node("where", (Node("eq", (gate, zero)), chosen, Node("mul", (v, scaled)))):
            factor, rest = split_factor(scaled)
            name = _SELF_GATED.get((factor, rest.op))
            is_guard = zero is ZERO and chosen is ZERO and rest is gate
            if name and is_guard and peel_factor(gate.args[0])[1] is v:
                return Node(name, *gate.args)
    return node
