"""Workloads beyond a plain function of a dense tensor: interfaces, layouts, rows and parameters."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import nonlin
from nonlin.bench import inputs
from nonlin.bench.workloads import Function, Workload, named

_SILU, _SWIGLU = named("silu swiglu")


def _interface(name: str, ours: Function, theirs: Function = F.silu) -> Workload:
    return Workload("silu", ours, theirs, variant={"interface": name})


def _in_place(function: Function) -> Function:
    # Applied again and again to one tensor, it would drive the values to 0.
    return lambda x: function(x.clone(), inplace=True)


INTERFACES = (
    _interface("function", nonlin.silu),
    _interface("module", nonlin.nn.SiLU(), torch.nn.SiLU()),
    _interface("user formula", nonlin.activation(lambda x: x * torch.sigmoid(x))),
    _interface("in place, with a clone", _in_place(nonlin.silu), _in_place(F.silu)),
    dataclasses.replace(
        _interface("NumPy", nonlin.silu, lambda array: F.silu(torch.from_numpy(array)).numpy()),
        inputs=inputs.array,
        has_gradient=False,
    ),
)


def _arranged(layout: str, arranged: inputs.Inputs) -> Workload:
    return dataclasses.replace(_SILU, inputs=arranged, variant={"layout": layout})


def _packed(layout: str, cut: Function) -> Workload:
    ours = functools.partial(nonlin.swiglu, layout=layout)  # type: ignore[arg-type]
    variant = {"layout": f"packed, {layout}"}
    return Workload("swiglu", ours, lambda x: _SWIGLU.eager(*cut(x)), inputs.packed, variant)


LAYOUTS = (
    _arranged("transposed", inputs.transposed),
    _arranged("half of each row", inputs.half_rows),
    _arranged("every other element", inputs.every_other),
    _arranged("channels last", inputs.channels_last),
    _packed("first", lambda x: x.chunk(2, -1)),
    _packed("second", lambda x: x.chunk(2, -1)[::-1]),
    _packed("interleaved", lambda x: (x[:, ::2], x[:, 1::2])),
)


def _shared(name: str, **arguments: object) -> Workload:
    """A function that has the same name and arguments in both libraries."""
    ours, theirs = (functools.partial(getattr(side, name), **arguments) for side in (nonlin, F))
    return Workload(name, ours, theirs)


def _norm(name: str, vectors: int) -> Workload:
    def over_rows(norm: Function) -> Function:
        return lambda x, *weights: norm(x, x.shape[-1:], *weights, eps=1e-5)

    ours, theirs = (over_rows(getattr(side, name)) for side in (nonlin, F))
    return Workload(name, ours, theirs, inputs.with_vectors(inputs.dense, vectors))


@functools.cache
def _labels(rows: int, classes: int) -> Tensor:
    return torch.arange(rows) % classes


def _with_labels(loss: Function) -> Function:
    return lambda logits: loss(logits, _labels(*logits.shape), reduction="none")


ROWS = (
    _norm("rms_norm", vectors=1),
    _norm("layer_norm", vectors=2),
    _shared("softmax", dim=-1),
    _shared("log_softmax", dim=-1),
    Workload("maxout", nonlin.maxout, lambda x: x.unflatten(-1, (-1, 2)).amax(-1), inputs.packed),
    Workload("cross_entropy", _with_labels(nonlin.cross_entropy), _with_labels(F.cross_entropy)),
)

SHORT_ROWS = tuple(
    dataclasses.replace(
        workload, inputs=inputs.with_vectors(inputs.short_rows, vectors), variant={"rows": "of 64"}
    )
    for workload, vectors in zip(ROWS, (1, 2, 0), strict=False)
)

RANDOM = (
    _shared("dropout", p=0.1),
    _shared("alpha_dropout", p=0.1, training=True),
    Workload(
        "stochastic_gate",
        nonlin.stochastic_gate,
        lambda x: x * (torch.rand_like(x) < torch.special.ndtr(x.detach())),
    ),
)


def _per_channel(swish: Function) -> Function:
    def apply(x: Tensor, beta: Tensor) -> Tensor:
        return swish(x, beta.view(-1, *[1] * (x.ndim - 2)))

    return apply


_LEARNED: dict[str, tuple[Function, Function, Function]] = {
    "prelu": (nonlin.prelu, F.prelu, lambda x, _: nonlin.leaky_relu(x, 0.25)),
    "swish": (
        _per_channel(nonlin.swish),
        _per_channel(lambda x, beta: x * torch.sigmoid(beta * x)),
        lambda x, _: nonlin.swish(x, 1.5),
    ),
}
_CHANNEL_LAYOUTS = {
    "channels first": inputs.channels_first,
    "channels last": inputs.channels_last,
    "rows of features": inputs.dense,
}

LEARNED = tuple(
    Workload(name, ours, theirs, inputs.with_vectors(each), {"layout": layout}, {"fixed": fixed})
    for name, (ours, theirs, fixed) in _LEARNED.items()
    for layout, each in _CHANNEL_LAYOUTS.items()
)

NOT_POINTWISE = "norm, softmax or dropout"

# Each kind of call, for its fixed cost.
CALLS = (
    *INTERFACES[:4],
    *(
        dataclasses.replace(workload, variant={"interface": interface})
        for interface, workloads in (
            ("function", named("relu gelu swish prelu swiglu")),
            (NOT_POINTWISE, (*ROWS[:3], RANDOM[0])),
        )
        for workload in workloads
    ),
)


def _novel(what: str, call: Callable[[Function, Tensor, int], Tensor]) -> Workload:
    def at_each_step(function: Function) -> Function:
        steps = itertools.cycle(range(2048))
        return lambda x: call(function, x, next(steps))

    return Workload("elu", at_each_step(nonlin.elu), at_each_step(F.elu), variant={"new": what})


NOVEL = (
    _novel("shape", lambda elu, x, step: elu(x.view(-1)[step:])),
    _novel("parameter", lambda elu, x, step: elu(x, 0.5 + step / 2048)),
)
