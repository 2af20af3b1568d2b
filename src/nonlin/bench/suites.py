"""The suites, and the targets that each is held to. A new suite is one more entry here."""

from collections.abc import Callable, Sequence

from nonlin.bench import contenders, processes, runtimes, variants
from nonlin.bench.architectures import CONVOLUTIONS, EXPERTS
from nonlin.bench.conditions import has_equal_pages
from nonlin.bench.contenders import against_eager, against_peers, against_static_peers
from nonlin.bench.feed_forward import FEED_FORWARD
from nonlin.bench.gpu import GPU
from nonlin.bench.grid import BOTH_PASSES, FORWARD, RECORDED, Grid
from nonlin.bench.health import HEALTH
from nonlin.bench.inference import INFERENCE_SUITE
from nonlin.bench.inputs import CHANNELS, IMAGE_BATCH, IMAGE_WIDTH, LARGE, MEDIUM, SMALL
from nonlin.bench.loss import LOSS
from nonlin.bench.models import model_cases, model_targets
from nonlin.bench.sparse import SPARSE
from nonlin.bench.steps import STEPS
from nonlin.bench.studies import STUDIES
from nonlin.bench.suite import Suite, Target, combined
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
    Workload,
    named,
)

_TWO_DTYPES = ("float32", "bfloat16")
_IMAGES = IMAGE_BATCH * CHANNELS * 63 * IMAGE_WIDTH
_ROWS = 2048 * 768
_HEADLINE = Grid(HEADLINE, against_peers, dtypes=_TWO_DTYPES)
_CHEAP_AND_COSTLY = named("relu tanh silu gelu swiglu")
_OVER_EAGER = ratio("eager", "nonlin")

_NEVER_SLOWER = at_least(
    1, "speed-up over the faster peer from 1e6 up, worst cell", where(lead, size=lambda n: n >= 1e6)
)


def _in(workloads: Sequence[Workload]) -> Callable[[str], bool]:
    return {workload.name for workload in workloads}.__contains__


def _near_a_copy(copy: str) -> Target:
    figure = where(ratio("nonlin", copy), size=lambda size: size >= 1e7)
    return at_most(1.25, f"forward from 1e7 up over a {copy}, worst cell", figure)


def _over_eager(function: str, bound: float) -> Target:
    figure = where(_OVER_EAGER, function=function, dtype="float32", size=_ROWS)
    return at_least(bound, f"{function} over eager in float32, worse pass", figure)


def _call_cost(passes: str, bound: float, pointwise: bool) -> Target:
    def is_covered(interface: str) -> bool:
        return (interface != variants.NOT_POINTWISE) == pointwise

    kind = "an activation" if pointwise else f"a {variants.NOT_POINTWISE}"
    figure = where(extra_cost, pass_=passes, interface=is_covered, new=None)
    return at_most(bound, f"extra cost of {kind}, {passes}, worst cell", figure, "s")


_SUITES = (
    Suite(
        "headline",
        "the common smooth and gated functions, on odd shapes",
        _HEADLINE,
        [on_average(2, "speed-up over the faster of eager and torch.compile", lead)],
    ),
    Suite(
        "equal-pages",
        "the headline when torch gets huge pages too, as with THP_MEM_ALLOC_ENABLE=1",
        lambda options: _HEADLINE(options) if has_equal_pages() else [],
        [on_average(3.2, "speed-up over the faster of eager and torch.compile", lead)],
    ),
    Suite(
        "catalogue",
        "every pointwise and gated function, also in 16 bits, on one thread and against a copy",
        combined(
            Grid(CATALOGUE, contenders.against_peers_and_copies, sizes=(MEDIUM, LARGE)),
            Grid(CATALOGUE, against_peers, (MEDIUM,), ("bfloat16",), passes=(FORWARD,)),
            Grid(_CHEAP_AND_COSTLY, against_peers, (MEDIUM,), ("float16",)),
            Grid(_CHEAP_AND_COSTLY, against_peers, (MEDIUM,), threads=(1,)),
        ),
        [_NEVER_SLOWER, _near_a_copy("clone"), _near_a_copy("warm copy")],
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
        "users' formulas of four or more operations, pointwise and along rows",
        combined(
            Grid(USER_FORMULAS, against_peers), Grid(ROW_FORMULAS, against_static_peers, (_ROWS,))
        ),
        [
            on_average(
                3, "pointwise: speed-up over eager", where(_OVER_EAGER, function=_in(USER_FORMULAS))
            ),
            at_least(
                3,
                "along rows: speed-up over eager with backward, worst",
                where(_OVER_EAGER, function=_in(ROW_FORMULAS), pass_=BOTH_PASSES),
            ),
        ],
    ),
    Suite(
        "interfaces",
        "one function through each interface, and on strided, channels-last and packed inputs",
        combined(
            Grid(variants.INTERFACES, against_peers, sizes=(SMALL, MEDIUM)),
            Grid(variants.LAYOUTS, against_static_peers, sizes=(_IMAGES,)),
        ),
    ),
    Suite(
        "calls",
        "the fixed cost of a call, also with a shape or parameter that is not cached",
        combined(
            Grid(variants.CALLS, against_eager, (64,), passes=(FORWARD, RECORDED, BOTH_PASSES)),
            Grid(variants.NOVEL, against_eager, (2**12, SMALL, MEDIUM), passes=(FORWARD,)),
        ),
        [
            _call_cost(passes, bound, pointwise)
            for pointwise in (True, False)
            for passes, bound in ((FORWARD, 3e-6), (RECORDED, 10e-6), (BOTH_PASSES, 10e-6))
        ],
    ),
    Suite(
        "rows",
        "norms, softmax, cross-entropy, maxout and dropout on rows of 768, and some on rows of 64",
        combined(
            Grid(variants.ROWS + variants.RANDOM, against_static_peers, (_ROWS,), _TWO_DTYPES),
            Grid(variants.SHORT_ROWS, against_static_peers, (2**20,)),
        ),
        [
            _over_eager("rms_norm", 3),
            _over_eager("layer_norm", 1.3),
            _over_eager("softmax", 1.3),
            _over_eager("dropout", 10),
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
    FEED_FORWARD,
    Suite(
        "models",
        "whole models without their output heads, before and after accelerate",
        model_cases,
        model_targets(),
    ),
    EXPERTS,
    CONVOLUTIONS,
    INFERENCE_SUITE,
    STEPS,
    LOSS,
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
        "in a new process: the import, a formula's first gradient, and accelerate's own time",
        combined(processes.startup_cases, processes.depth_cases),
        [
            at_most(0.15, "import", value("import"), "s"),
            at_most(0.3, "first formula", value("first formula"), "s"),
            at_most(0.3, "next formula", value("next formula"), "s"),
            at_most(
                3,
                f"accelerate's first call on {processes.SHALLOW} layers",
                where(value("first call"), layers=processes.SHALLOW),
                "s",
            ),
            Target(
                "accelerate's time for a layer, deep over shallow", growth_with_depth, 1.25, False
            ),
        ],
        baseline=None,
    ),
    SPARSE,
    HEALTH,
    STUDIES,
    GPU,
)

SUITES = {suite.name: suite for suite in _SUITES}
