"""The suites, and the targets that each is held to. A new suite is one more entry here."""

from nonlin.bench import contenders, processes, runtimes, variants
from nonlin.bench.architectures import CONVOLUTIONS, EXPERTS
from nonlin.bench.compiled_steps import COMPILED
from nonlin.bench.conditions import keeping_freed_memory
from nonlin.bench.contenders import against_eager, against_peers, against_static_peers
from nonlin.bench.feed_forward import FEATURES, TOKENS, feed_forward_cases
from nonlin.bench.gpu import GPU
from nonlin.bench.grid import BOTH_PASSES, FORWARD, RECORDED, Grid
from nonlin.bench.health import HEALTH
from nonlin.bench.inference import INFERENCE_SUITE
from nonlin.bench.inputs import CHANNELS, IMAGE_BATCH, IMAGE_WIDTH, LARGE, MEDIUM, SMALL
from nonlin.bench.loss import LOSS
from nonlin.bench.models import model_cases, model_targets
from nonlin.bench.products import ODD_BLOCKS, PRODUCTS
from nonlin.bench.sparse import SPARSE
from nonlin.bench.steps import STEPS
from nonlin.bench.studies import STUDIES
from nonlin.bench.suite import Suite, Target
from nonlin.bench.targets import (
    at_least,
    at_most,
    extra_cost,
    growth_with_depth,
    lead,
    on_average,
    ratio,
    value,
    where,
)
from nonlin.bench.workloads import (
    CATALOGUE,
    HEADLINE,
    ROW_FORMULAS,
    SMOOTH_FUNCTIONS,
    USER_FORMULAS,
    named,
)

_TWO_DTYPES = ("float32", "bfloat16")
_IMAGES = IMAGE_BATCH * CHANNELS * 63 * IMAGE_WIDTH
_OVER_EAGER = ratio("eager", "nonlin")

_NEVER_SLOWER = at_least(
    1, "speed-up over the faster peer from 1e6 up, worst cell", where(lead, size=lambda n: n >= 1e6)
)


def _near_a_copy(copy: str) -> Target:
    figure = where(ratio("nonlin", copy), size=lambda size: size >= 1e7)
    return at_most(1.25, f"forward from 1e7 up over a {copy}, worst cell", figure)


def _over_eager(function: str, bound: float) -> Target:
    figure = where(_OVER_EAGER, function=function, dtype="float32")
    return at_least(bound, f"{function} over eager in float32, worse pass", figure)


def _call_cost(passes: str, bound: float, pointwise: bool) -> Target:
    def is_covered(interface: str) -> bool:
        return (interface != variants.NOT_POINTWISE) == pointwise

    kind = "an activation" if pointwise else f"a {variants.NOT_POINTWISE}"
    figure = where(extra_cost, pass_=passes, interface=is_covered)
    return at_most(bound, f"extra cost of {kind}, {passes}, worst cell", figure, "s")


_SUITES = (
    Suite(
        "headline",
        "the common smooth and gated functions, on odd shapes",
        Grid(HEADLINE, against_peers, dtypes=_TWO_DTYPES),
        [on_average(2, "speed-up over the faster of eager and torch.compile", lead)],
    ),
    Suite(
        "catalogue",
        "every pointwise and gated function, and forward against a copy",
        Grid(CATALOGUE, contenders.against_peers_and_copies, sizes=(MEDIUM, LARGE)),
        [_NEVER_SLOWER, _near_a_copy("clone"), _near_a_copy("warm copy")],
    ),
    Suite(
        "warm",
        "the same forward passes where malloc keeps freed memory, so that no one pays for pages",
        Grid(
            CATALOGUE,
            contenders.against_peers_and_copies,
            sizes=(LARGE,),
            passes=(FORWARD,),
            conditions=keeping_freed_memory,
        ),
    ),
    Suite(
        "bfloat16",
        "every pointwise and gated function in bfloat16",
        Grid(CATALOGUE, against_peers, (MEDIUM,), ("bfloat16",), passes=(FORWARD,)),
        [_NEVER_SLOWER],
    ),
    Suite(
        "float16",
        "cheap and costly functions in float16",
        Grid(named("relu tanh silu gelu swiglu"), against_peers, (MEDIUM,), ("float16",)),
        [_NEVER_SLOWER],
    ),
    Suite(
        "one-thread",
        "cheap and costly functions on one thread",
        Grid(named("relu tanh silu gelu swiglu"), against_peers, (MEDIUM,), threads=(1,)),
        [_NEVER_SLOWER],
    ),
    Suite(
        "sizes",
        "exact GELU from 64 to 2^26 elements",
        Grid(
            named("gelu"),
            contenders.against_peers_and_copies,
            sizes=[2**power for power in (6, 10, 14, 16, 18, 20, 22, 24, 26)],
        ),
        [_NEVER_SLOWER, _near_a_copy("clone"), _near_a_copy("warm copy")],
    ),
    Suite(
        "eager",
        "the smooth functions against eager alone, at powers of two",
        Grid(SMOOTH_FUNCTIONS, against_eager, sizes=(2**16, 2**20, 2**24)),
        [on_average(1.7, "speed-up over eager", _OVER_EAGER)],
    ),
    Suite(
        "runtimes",
        "forward against ONNX Runtime and JAX, where they are installed",
        Grid(
            SMOOTH_FUNCTIONS,
            runtimes.against_runtimes,
            passes=(FORWARD,),
            rest=runtimes.REST_SECONDS,
        ),
    ),
    Suite(
        "formulas",
        "users' formulas of four or more operations",
        Grid(USER_FORMULAS, against_peers),
        [on_average(3, "speed-up over eager", _OVER_EAGER)],
    ),
    Suite(
        "interfaces",
        "one function through each interface",
        Grid(variants.INTERFACES, against_peers, sizes=(SMALL, MEDIUM)),
    ),
    Suite(
        "layouts",
        "strided, channels-last and packed inputs",
        Grid(variants.LAYOUTS, against_static_peers, sizes=(_IMAGES,)),
    ),
    Suite(
        "calls",
        "the fixed cost of a call",
        Grid(variants.CALLS, against_eager, (64,), passes=(FORWARD, RECORDED, BOTH_PASSES)),
        [
            _call_cost(passes, bound, pointwise)
            for pointwise in (True, False)
            for passes, bound in ((FORWARD, 3e-6), (RECORDED, 10e-6), (BOTH_PASSES, 10e-6))
        ],
    ),
    Suite(
        "novel",
        "calls that are unlike any of the last thousand, and so are checked or planned afresh",
        Grid(variants.NOVEL, against_eager, (2**12, SMALL, MEDIUM), passes=(FORWARD,)),
    ),
    Suite(
        "short-rows",
        "norms and softmax on rows of 64, as in attention's heads",
        Grid(variants.SHORT_ROWS, against_static_peers, (2**20,)),
    ),
    Suite(
        "rows",
        "norms, softmax, maxout and dropout on 2048 rows of 768",
        Grid(variants.ROWS + variants.RANDOM, against_static_peers, (2048 * 768,), _TWO_DTYPES),
        [
            _over_eager("rms_norm", 3),
            _over_eager("layer_norm", 1.3),
            _over_eager("softmax", 1.3),
            _over_eager("dropout", 10),
        ],
    ),
    Suite(
        "row-formulas",
        "users' formulas that look along 2048 rows of 768",
        Grid(ROW_FORMULAS, against_static_peers, (2048 * 768,)),
        [
            at_least(
                3, "speed-up over eager with backward, worst", where(_OVER_EAGER, pass_=BOTH_PASSES)
            )
        ],
    ),
    Suite(
        "learned",
        "a learned parameter for each channel, against nonlin with a fixed one",
        Grid(variants.LEARNED, against_static_peers, sizes=(_IMAGES,), passes=(BOTH_PASSES,)),
        [at_most(1.3, "time over a fixed parameter's, worst cell", ratio("nonlin", "fixed"))],
    ),
    Suite(
        "values",
        "nonlin on values that lead to subnormal numbers, against standard normal ones",
        # Small enough for the cache, so that waiting for memory cannot hide slow arithmetic.
        Grid(SMOOTH_FUNCTIONS + USER_FORMULAS, contenders.across_values, sizes=(2**18,)),
        # The aim is 1; the rest is room for noise in the worst of a hundred ratios.
        [at_most(1.25, "time over normal, worst cell", lambda c: max(c.ratios("normal").values()))],
        baseline="normal",
    ),
    Suite(
        "feed-forward",
        f"FeedForward on {TOKENS} tokens of {FEATURES} features",
        feed_forward_cases,
    ),
    Suite(
        "models",
        "whole models without their output heads, before and after accelerate",
        model_cases,
        model_targets(),
    ),
    EXPERTS,
    CONVOLUTIONS,
    PRODUCTS,
    ODD_BLOCKS,
    INFERENCE_SUITE,
    STEPS,
    COMPILED,
    LOSS,
    Suite(
        "depth",
        "the time that accelerate itself takes, on models of width 64 in a new process",
        processes.depth_cases,
        [
            at_most(
                3,
                f"first call on {processes.SHALLOW} layers",
                where(value("first call"), layers=processes.SHALLOW),
                "s",
            ),
            Target("time for a layer, deep over shallow", growth_with_depth, 1.25, False),
        ],
        baseline=None,
    ),
    Suite(
        "leaks",
        "memory gained over many calls, and over many formulas made and dropped",
        processes.leak_cases,
        [
            at_most(4 * 2**20, f"growth over the {job}", where(value("growth"), job=job), "B")
            for job in ("calls", "formulas")
        ],
        baseline=None,
    ),
    Suite(
        "startup",
        "the import after torch's, and a formula from definition to its first gradient",
        processes.startup_cases,
        [
            at_most(bound, step, value(step), "s")
            for step, bound in (("import", 0.15), ("first formula", 0.3), ("next formula", 0.3))
        ],
        baseline=None,
    ),
    SPARSE,
    HEALTH,
    STUDIES,
    GPU,
)

SUITES = {suite.name: suite for suite in _SUITES}
