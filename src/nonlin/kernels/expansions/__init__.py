"""Each primitive in terms of what a vector unit does natively, once for every back end."""

from collections.abc import Callable, Collection, Iterable

from nonlin.formula.graph import Node, rebuild
from nonlin.kernels.expansions import exponential, gaussian, logarithmic, random, trigonometric
from nonlin.kernels.expansions.elements import Precision, at_least, larger, sign, smaller

EXPANSIONS: dict[str, Callable[..., Node]] = {
    "exp": exponential.exp,
    "decay": exponential.decay,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "bell": exponential.bell,
    "sigmoid_plus_slope": exponential.sigmoid_plus_slope,
    "tanh": exponential.tanh,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "log1pexp": exponential.log1pexp,
    "mish_gate": exponential.mish_gate,
    "mish_slope": exponential.mish_slope,
    "gauss": gaussian.gauss,
    "erfc": gaussian.erfc,
    "erfc_plus_slope": gaussian.erfc_plus_slope,
    "erf": gaussian.erf,
    "log": logarithmic.log,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "pow": logarithmic.power,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "atan": trigonometric.atan,
    "noise": lambda _, *seeds: random.noise(*seeds),
    "sign": lambda _, u: sign(u),
    "relu": lambda _, u: at_least(u, 0),
    "confine": lambda _, u, low, high: smaller(larger(u, low), high),
    **dict.fromkeys(("maximum", "clamp_min"), lambda _, a, b: larger(a, b)),
    **dict.fromkeys(("minimum", "clamp_max"), lambda _, a, b: smaller(a, b)),
    "detach": lambda _, u: u,
}


def expand(
    roots: Iterable[Node], precision: Precision, native: Collection[str] = ()
) -> tuple[Node, ...]:
    """Expand every primitive but those that the back end has as `native` operations."""

    def rule(node: Node) -> Node:
        expansion = None if node.op in native else EXPANSIONS.get(node.op)
        return expansion(precision, *node.args) if expansion else node

    return rebuild(roots, rule)
