"""Tracing pointwise calls into formulas, so that `x * torch.sigmoid(x)` is one activation.

Each call runs eagerly, and is recorded with the graph that `accelerate` has for it. A formula ends
where its value goes into any other kind of call, or is combined with another tensor.
"""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from nonlin.formula import Formula, FormulaError
from nonlin.formula.formula import X, check_and_stabilise
from nonlin.formula.graph import Node, constant, substitute
from nonlin.health.curve import is_linear
from nonlin.health.masks import Mask
from nonlin.health.origins import Origin, Origins
from nonlin.models.interception import Call, is_float_tensor
from nonlin.models.operators import CASTS, POINTWISE, argument, graph_of

# The functions that consume a hidden layer's output. Losses and statistics use others.
_LAYER_CALLS = re.compile(
    r"linear|addmm|matmul|einsum|conv.*|.*dropout.*|.*pool.*|.*_norm|flatten|view|reshape|cat"
)
_JOINS = re.compile(r"[ri]?(add|mul)|output")
# A longer chain of nonlinear calls is not treated as an activation.
_MAX_STEPS = 16


class Place(NamedTuple):
    """The running module, and the padding mask that applies in it."""

    module: nn.Module
    mask: Mask | None


class FoundActivation(NamedTuple):
    """A call of an activation, and its output."""

    call: Call
    output: Tensor
    place: Place
    # The origin of the input.
    origin: Origin | None
    # The call together with the linear operations around it, as in sin(30 * x), and its output.
    outer_call: Call
    result: Tensor
    # Whether the module computes nothing else.
    is_module: bool = False
    # False if no call has consumed the output, and the model has not returned it.
    is_used: bool = True


@dataclass(eq=False)
class _Source:
    """The tensor that a formula starts from, or a copy once that has been overwritten."""

    tensor: Tensor
    origin: Origin | None


@dataclass(eq=False)
class _Step:
    """A nonlinear call. `found` is set if it is one of the known activations."""

    place: Place
    found: FoundActivation | None


class _Trace(NamedTuple):
    """A tensor's value, as a graph in terms of its source."""

    source: _Source
    node: Node = X
    parameters: dict[Node, Tensor] = {}  # noqa: RUF012
    steps: tuple[_Step, ...] = ()


class InlineFormulas:
    """Traces the pointwise calls of one pass, and calls `report` with each finished activation."""

    def __init__(self, origins: Origins, report: Callable[[FoundActivation], None]) -> None:
        self._origins, self._report = origins, report
        self._traces = WeakTensorKeyDictionary()
        # Keys and values are weak: a source holds its tensor, which a checkpoint must be able to
        # free.
        self._sources = WeakTensorKeyDictionary()
        # The steps that are not yet part of a reported activation.
        self._open: dict[_Step, None] = {}

    def activation(
        self, call: Call, place: Place, run: Callable[[], Tensor], is_known: bool
    ) -> Tensor:
        """Run and trace an activation function. If `is_known`, it can be reported on its own."""
        x = call.x
        if call.up is not None:
            self.end(x, "output")
        trace, origin = self._trace_of(x), self._origins.get(x)
        if call.inplace:
            call = call._replace(x=self.before_write(x, is_needed=True))
        output = run()
        found = FoundActivation(call, output, place, origin, call, output) if is_known else None
        step = self._step(place, found)
        given = [each if isinstance(each, Tensor) else constant(each) for each in call.parameters]
        parameters = {_variable(each): each for each in given if isinstance(each, Tensor)}
        nodes = [trace.node, *[_variable(e) if isinstance(e, Tensor) else e for e in given]]
        node = substitute(call.formula.body, dict(zip(call.formula.variables, nodes, strict=True)))
        if call.up is None:
            steps = (*trace.steps, step)
            self._traces[output] = _Trace(trace.source, node, trace.parameters | parameters, steps)
        else:
            self._end_separately([step])
        return output

    def trace_call(
        self, func: Any, args: Any, kwargs: dict[str, Any], place: Place
    ) -> _Trace | None:
        """The trace that this call's result will have, or None if it is not part of a formula."""
        if func in CASTS and args and self._is_followed(args[0]):
            return self._trace_of(args[0])
        if func not in POINTWISE:
            return None
        values = [*args, *kwargs.values()]
        tensors = [each for each in values if isinstance(each, Tensor)]
        data = [each for each in tensors if not self._is_parameter(each)]
        if not data or not all(each.shape == data[0].shape for each in data):
            return None
        if not all(is_float_tensor(each) or each in self._traces for each in data):
            return None
        traces = {id(each): self._trace_of(each) for each in data}
        (source, *others) = {trace.source for trace in traces.values()}
        pattern = [
            _DATA if id(e) in traces else _PARAMETER if isinstance(e, Tensor) else e for e in values
        ]
        graph = (
            None
            if others or not all(map(_is_plain, pattern))
            else _graph(func, tuple(pattern), tuple(kwargs))
        )
        steps = tuple(dict.fromkeys(step for trace in traces.values() for step in trace.steps))
        if graph is None or len(steps) > _MAX_STEPS:
            return None
        node, is_nonlinear = graph
        if not (steps or is_nonlinear) and len(data) < len(tensors) and "mul" not in func.__name__:
            return None  # A bias belongs to the layer before.
        parameters = {k: v for trace in traces.values() for k, v in trace.parameters.items()}
        parameters |= {_variable(each): each for each in tensors if id(each) not in traces}
        given = {
            argument(index): traces[id(each)].node if id(each) in traces else _variable(each)
            for index, each in enumerate(values)
            if isinstance(each, Tensor)
        }
        steps += (self._step(place, None),) if is_nonlinear else ()
        return _Trace(source, substitute(node, given), parameters, steps)

    def __setitem__(self, result: Tensor, trace: _Trace) -> None:
        if result is not trace.source.tensor:
            self._traces[result] = trace

    def before_write(self, tensor: Tensor, is_needed: bool = False) -> Tensor:
        """Give unfinished formulas a copy of a tensor that is about to be modified in place."""
        source = self._source(tensor)
        self._sources.pop(tensor, None)
        steps = [each for each in self._open if each.found and each.found.call.x is tensor]
        copy = tensor.detach().clone() if is_needed or source or steps else tensor
        if source is not None:
            source.tensor = copy
        for step in steps:
            assert step.found is not None
            call = step.found.call._replace(x=copy)
            step.found = step.found._replace(call=call, outer_call=call)
        return copy

    def forget(self, tensor: Tensor) -> None:
        """Drop the tensor's trace, so that a new formula starts from it."""
        self._traces.pop(tensor, None)
        self._sources.pop(tensor, None)

    def source_of(self, tensor: Tensor) -> object:
        return self._trace_of(tensor).source

    def end(self, tensor: Tensor, consumer: str) -> None:
        """End the tensor's formula. `consumer` is the function that consumes it, or is "output"."""
        trace = self._traces.get(tensor)
        if trace is None or not trace.steps or not is_float_tensor(tensor):
            return
        self.forget(tensor)
        known, origin = [each for each in trace.steps if each.found], trace.source.origin
        feeds_layer = _LAYER_CALLS.fullmatch(consumer)
        is_activation = (
            (feeds_layer or _JOINS.fullmatch(consumer))
            if known
            else feeds_layer and origin and origin.is_layer
        )
        if not all(each in self._open for each in trace.steps):
            self._end_separately(trace.steps)
        elif len(known) == len(trace.steps) == 1:
            self._end_with_linear_calls(trace, tensor)
        elif is_activation and len(known) < len(trace.steps):
            self._end_as_one(trace, tensor, trace.steps[-1].place, is_module=False)
        else:
            self._end_separately(known)

    def end_module(self, source: object, output: object, place: Place) -> None:
        """Report a module that has returned as one activation, if it computed a formula."""
        trace = (
            self._traces.get(output)
            if isinstance(output, Tensor) and is_float_tensor(output)
            else None
        )
        if trace and trace.source is source and trace.steps and {*trace.steps} <= {*self._open}:
            self.forget(output)  # type: ignore[arg-type]
            self._end_as_one(trace, output, place, is_module=True)  # type: ignore[arg-type]

    def end_all(self) -> None:
        """Report the activations whose output nothing has consumed."""
        for step in self._open:
            step.found = step.found and step.found._replace(is_used=False)
        self._end_separately(list(self._open))

    def _end_separately(self, steps: Sequence[_Step]) -> None:
        """Report each known activation among the steps separately."""
        for step in steps:
            if (found := self._close(step)) is not None:
                self._report(found)

    def _close(self, step: _Step) -> FoundActivation | None:
        found, step.found = step.found, None
        self._open.pop(step, None)
        return found

    def _end_with_linear_calls(self, trace: _Trace, result: Tensor) -> None:
        (step,) = trace.steps
        assert step.found is not None
        is_bare = result is step.found.output and step.found.call.x is trace.source.tensor
        if not is_bare and (outer_call := _call_of(trace)) is not None:
            step.found = step.found._replace(outer_call=outer_call, result=result)
        self._end_separately([step])

    def _end_as_one(self, trace: _Trace, output: Tensor, place: Place, is_module: bool) -> None:
        """Report the whole trace as one activation."""
        if (call := _call_of(trace)) is None:
            self._end_separately(trace.steps)
            return
        for step in trace.steps:
            self._close(step)
        self._report(
            FoundActivation(call, output, place, trace.source.origin, call, output, is_module)
        )

    def _trace_of(self, tensor: Tensor) -> _Trace:
        trace = self._traces.get(tensor)
        if trace is not None and all(each in self._open for each in trace.steps):
            return trace
        source = self._source(tensor) or _Source(tensor, self._origins.get(tensor))
        self._sources[tensor] = weakref.ref(source)
        return _Trace(source)

    def _is_followed(self, tensor: Tensor) -> bool:
        return tensor in self._traces or self._source(tensor) is not None

    def _source(self, tensor: Tensor) -> _Source | None:
        return self._sources[tensor]() if tensor in self._sources else None

    def _step(self, place: Place, found: FoundActivation | None) -> _Step:
        self._open[step := _Step(place, found)] = None
        return step

    def _is_parameter(self, tensor: Tensor) -> bool:
        """Whether it is a scalar or a per-channel vector that does not come from the data."""
        return (
            is_vector(tensor)
            and self._origins.get(tensor) is None
            and not self._is_followed(tensor)
        )


# Cache keys that stand for a data tensor and for a parameter.
_DATA, _PARAMETER = Node("input", value="large"), Node("input", value="small")


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, Node | int | float | str)


@functools.lru_cache(maxsize=1024)
def _graph(func: Any, pattern: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Node, bool] | None:
    """The graph of a call, and whether it is nonlinear in its `_DATA` arguments."""
    given = [argument(i) if isinstance(each, Node) else each for i, each in enumerate(pattern)]
    try:
        node = graph_of(func, given, names, None)
    except (FormulaError, TypeError):
        return None
    joined = substitute(node, {argument(i): X for i, each in enumerate(pattern) if each is _DATA})
    return node, not is_linear(Formula([X], [joined]))


def _variable(tensor: Tensor) -> Node:
    return Node("parameter", value=f"tensor {id(tensor)}")


def _call_of(trace: _Trace) -> Call | None:
    names = [Node("parameter", value=f"p{index}") for index in range(len(trace.parameters))]
    try:
        body = check_and_stabilise(
            substitute(trace.node, dict(zip(trace.parameters, names, strict=True)))
        )
    except FormulaError:
        return None
    return Call(
        Formula([X, *names], [body]), trace.source.tensor, [*trace.parameters.values()], False
    )


def is_vector(tensor: Tensor) -> bool:
    """Whether at most one dimension is longer than 1."""
    return tensor.numel() in (1, *tensor.shape)


def is_torch_activation(module: nn.Module) -> bool:
    return type(module).__module__ == nn.ReLU.__module__ and not module._modules
