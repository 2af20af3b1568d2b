"""Following pointwise calls into whole formulas, so that `x * torch.sigmoid(x)` is one activation.

Each call has the graph that `accelerate` gives it, but runs at once. A formula ends where its value
goes into any other kind of call, or is joined with another tensor.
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
from nonlin.formula.formula import X, finished
from nonlin.formula.graph import Node, constant, substitute
from nonlin.health.curve import is_linear
from nonlin.health.masks import Mask
from nonlin.health.origins import Origin, Origins
from nonlin.models.interception import Call, is_signal
from nonlin.models.operators import CASTS, POINTWISE, argument, graph_of

# The calls that a hidden layer's values go on to. A loss or a statistic takes others.
_PASSES_ON = re.compile(
    r"linear|addmm|matmul|einsum|conv.*|.*dropout.*|.*pool.*|.*_norm|flatten|view|reshape|cat"
)
_JOINS = re.compile(r"[ri]?(add|mul)|output")
# A longer chain of calls is no activation.
_MOST_STEPS = 16


class Place(NamedTuple):
    module: nn.Module
    mask: Mask | None


class Found(NamedTuple):
    """An activation, and the tensor that it gave."""

    call: Call
    output: Tensor
    place: Place
    # That of its input.
    origin: Origin | None
    # With the linear calls around it, as in sin(30 * x), and the tensor that those gave.
    whole: Call
    result: Tensor
    # Whether it is all that the module does.
    is_module: bool = False
    # False if no call has taken its output, and the model has not returned it.
    is_used: bool = True


@dataclass(eq=False)
class _Source:
    """The tensor that a formula starts from, or a copy once that has been overwritten."""

    tensor: Tensor
    origin: Origin | None


@dataclass(eq=False)
class _Step:
    """A call that is not linear. If it is one of the known activations, that is `found`."""

    place: Place
    found: Found | None


class _Trace(NamedTuple):
    source: _Source
    node: Node = X
    parameters: dict[Node, Tensor] = {}  # noqa: RUF012
    steps: tuple[_Step, ...] = ()


class InlineFormulas:
    def __init__(self, origins: Origins, report: Callable[[Found], None]) -> None:
        self._origins, self._report = origins, report
        self._traces = WeakTensorKeyDictionary()
        # Weak both ways, since a source holds its tensor and a checkpoint counts on that to go.
        self._sources = WeakTensorKeyDictionary()
        # The steps that are not yet part of a reported activation.
        self._open: dict[_Step, None] = {}

    def activation(
        self, call: Call, place: Place, run: Callable[[], Tensor], is_known: bool
    ) -> Tensor:
        """Run one of the functions that are activations by themselves, if that `is_known`."""
        x = call.x
        if call.up is not None:
            self.end(x, "output")
        trace, origin = self._trace_of(x), self._origins.get(x)
        if call.inplace:
            call = call._replace(x=self.before_write(x, is_needed=True))
        output = run()
        found = Found(call, output, place, origin, call, output) if is_known else None
        step = self._step(place, found)
        given = [each if isinstance(each, Tensor) else constant(each) for each in call.parameters]
        parameters = {_variable(each): each for each in given if isinstance(each, Tensor)}
        nodes = [trace.node, *[_variable(e) if isinstance(e, Tensor) else e for e in given]]
        node = substitute(call.formula.body, dict(zip(call.formula.variables, nodes, strict=True)))
        if call.up is None:
            steps = (*trace.steps, step)
            self._traces[output] = _Trace(trace.source, node, trace.parameters | parameters, steps)
        else:
            self._end_alone([step])
        return output

    def following(
        self, func: Any, args: Any, kwargs: dict[str, Any], place: Place
    ) -> _Trace | None:
        """Before a call: the trace of its result, or None if it is no part of a formula."""
        if func in CASTS and args and self._is_followed(args[0]):
            return self._trace_of(args[0])
        if func not in POINTWISE:
            return None
        values = [*args, *kwargs.values()]
        tensors = [each for each in values if isinstance(each, Tensor)]
        large = [each for each in tensors if not self._is_parameter(each)]
        if not large or not all(each.shape == large[0].shape for each in large):
            return None
        if not all(is_signal(each) or each in self._traces for each in large):
            return None
        traces = {id(each): self._trace_of(each) for each in large}
        (source, *others) = {trace.source for trace in traces.values()}
        pattern = [
            _LARGE if id(e) in traces else _SMALL if isinstance(e, Tensor) else e for e in values
        ]
        graph = (
            None
            if others or not all(map(_is_plain, pattern))
            else _graph(func, tuple(pattern), tuple(kwargs))
        )
        steps = tuple(dict.fromkeys(step for trace in traces.values() for step in trace.steps))
        if graph is None or len(steps) > _MOST_STEPS:
            return None
        node, is_bent = graph
        if not (steps or is_bent) and len(large) < len(tensors) and "mul" not in func.__name__:
            return None  # A bias belongs to the layer before.
        parameters = {k: v for trace in traces.values() for k, v in trace.parameters.items()}
        parameters |= {_variable(each): each for each in tensors if id(each) not in traces}
        given = {
            argument(index): traces[id(each)].node if id(each) in traces else _variable(each)
            for index, each in enumerate(values)
            if isinstance(each, Tensor)
        }
        steps += (self._step(place, None),) if is_bent else ()
        return _Trace(source, substitute(node, given), parameters, steps)

    def __setitem__(self, result: Tensor, trace: _Trace) -> None:
        if result is not trace.source.tensor:
            self._traces[result] = trace

    def before_write(self, tensor: Tensor, is_needed: bool = False) -> Tensor:
        """Open formulas go on with a copy of a tensor that is about to be overwritten."""
        source = self._source(tensor)
        self._sources.pop(tensor, None)
        steps = [each for each in self._open if each.found and each.found.call.x is tensor]
        copy = tensor.detach().clone() if is_needed or source or steps else tensor
        if source is not None:
            source.tensor = copy
        for step in steps:
            assert step.found is not None
            call = step.found.call._replace(x=copy)
            step.found = step.found._replace(call=call, whole=call)
        return copy

    def forget(self, tensor: Tensor) -> None:
        """Formulas start anew from this tensor."""
        self._traces.pop(tensor, None)
        self._sources.pop(tensor, None)

    def source_of(self, tensor: Tensor) -> object:
        return self._trace_of(tensor).source

    def end(self, tensor: Tensor, user: str) -> None:
        """The tensor goes into the function of this name, or is an "output"."""
        trace = self._traces.get(tensor)
        if trace is None or not trace.steps or not is_signal(tensor):
            return
        self.forget(tensor)
        known, origin = [each for each in trace.steps if each.found], trace.source.origin
        passes_on = _PASSES_ON.fullmatch(user)
        goes_on = (
            (passes_on or _JOINS.fullmatch(user))
            if known
            else passes_on and origin and origin.is_layer
        )
        if not all(each in self._open for each in trace.steps):
            self._end_alone(trace.steps)
        elif len(known) == len(trace.steps) == 1:
            self._end_with_linear_calls(trace, tensor)
        elif goes_on and len(known) < len(trace.steps):
            self._end_whole(trace, tensor, trace.steps[-1].place, is_module=False)
        else:
            self._end_alone(known)

    def end_module(self, source: object, output: object, place: Place) -> None:
        """A small module has returned. It is an activation if it gave a formula of its input."""
        trace = (
            self._traces.get(output) if isinstance(output, Tensor) and is_signal(output) else None
        )
        if trace and trace.source is source and trace.steps and {*trace.steps} <= {*self._open}:
            self.forget(output)  # type: ignore[arg-type]
            self._end_whole(trace, output, place, is_module=True)  # type: ignore[arg-type]

    def end_all(self) -> None:
        for step in self._open:
            step.found = step.found and step.found._replace(is_used=False)
        self._end_alone(list(self._open))

    def _end_alone(self, steps: Sequence[_Step]) -> None:
        for step in steps:
            if (found := self._close(step)) is not None:
                self._report(found)

    def _close(self, step: _Step) -> Found | None:
        found, step.found = step.found, None
        self._open.pop(step, None)
        return found

    def _end_with_linear_calls(self, trace: _Trace, result: Tensor) -> None:
        (step,) = trace.steps
        assert step.found is not None
        is_bare = result is step.found.output and step.found.call.x is trace.source.tensor
        if not is_bare and (whole := _call_of(trace)) is not None:
            step.found = step.found._replace(whole=whole, result=result)
        self._end_alone([step])

    def _end_whole(self, trace: _Trace, output: Tensor, place: Place, is_module: bool) -> None:
        if (call := _call_of(trace)) is None:
            self._end_alone(trace.steps)
            return
        for step in trace.steps:
            self._close(step)
        self._report(Found(call, output, place, trace.source.origin, call, output, is_module))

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

    def _step(self, place: Place, found: Found | None) -> _Step:
        self._open[step := _Step(place, found)] = None
        return step

    def _is_parameter(self, tensor: Tensor) -> bool:
        """A number, or a value for each channel, that does not come from the data."""
        is_vector = tensor.numel() in (1, *tensor.shape)
        return is_vector and self._origins.get(tensor) is None and not self._is_followed(tensor)


_LARGE, _SMALL = Node("input", value="large"), Node("input", value="small")


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, Node | int | float | str)


@functools.lru_cache(maxsize=1024)
def _graph(func: Any, pattern: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Node, bool] | None:
    """A call's value in terms of its arguments, and whether it is bent in the large ones."""
    given = [argument(i) if isinstance(each, Node) else each for i, each in enumerate(pattern)]
    try:
        node = graph_of(func, given, names, None)
    except (FormulaError, TypeError):
        return None
    joined = substitute(node, {argument(i): X for i, each in enumerate(pattern) if each is _LARGE})
    return node, not is_linear(Formula([X], [joined]))


def _variable(tensor: Tensor) -> Node:
    return Node("parameter", value=f"tensor {id(tensor)}")


def _call_of(trace: _Trace) -> Call | None:
    names = [Node("parameter", value=f"p{index}") for index in range(len(trace.parameters))]
    try:
        body = finished(substitute(trace.node, dict(zip(trace.parameters, names, strict=True))))
    except FormulaError:
        return None
    return Call(
        Formula([X, *names], [body]), trace.source.tensor, [*trace.parameters.values()], False
    )


def is_torchs_activation(module: nn.Module) -> bool:
    return type(module).__module__ == nn.ReLU.__module__ and not module._modules
