"""The GPU suite: a large model's hidden tensors in bfloat16, and the targets for an H100."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import nonlin
from nonlin.bench.compiled import compiled
from nonlin.bench.loss import Head
from nonlin.bench.suite import HELD, PEAK, Case, Options, Suite, Target
from nonlin.bench.targets import PerCell, at_least, at_most, ratio, where
from nonlin.bench.workloads import USER_FORMULAS, Function, named
from nonlin.measure.memory import allocated
from nonlin.measure.timing import interleaved
from nonlin.ops import uses_kernel

_FORWARD, _BACKWARD, _BOTH = "fwd", "bwd", "fwd+bwd"
_POINTWISE = {each.name: each for each in named("relu silu gelu gelu_tanh swiglu geglu")}
# x + 2 sin(x / 2)², which is five operations.
_FORMULA = next(each for each in USER_FORMULAS if each.name == "slow_snake")
_NORM, _BLOCK, _LOSS = "rms_norm", "feed-forward", "linear_cross_entropy"
_EPS = 1e-6


@dataclass(frozen=True)
class Scale:
    """Where and how large. The default is Llama 3 8B's feed-forward block."""

    device: str = "cuda"
    tokens: int = 16_384
    width: int = 14_336
    features: int = 4096
    classes: int = 128_256
    # Calls for each wait, so that the host runs ahead of the device as it does in training.
    queued: int = 8

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def time(self, calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
        def drained(call: Callable[[], object]) -> None:
            for _ in range(self.queued):
                call()
            torch.get_device_module(self.device).synchronize()

        batches = {name: functools.partial(drained, call) for name, call in calls.items()}
        return {name: time / self.queued for name, time in interleaved(batches, seconds).items()}


def gpu_cases(options: Options, scale: Scale | None = None) -> list[Case]:
    """None without a GPU, unless a `scale` names another device."""
    if scale is None and not torch.cuda.is_available():
        return []
    kernels = [*_POINTWISE, _FORMULA.name, _NORM]
    chosen = [(name, each) for name in kernels for each in (_FORWARD, _BACKWARD, _BOTH)]
    return [
        Case(
            {"function": name, "measure": measure},
            functools.partial(_measure, name, measure, scale or Scale(), options),
        )
        for name, measure in [
            *chosen,
            (_BLOCK, _BOTH),
            (_BLOCK, HELD),
            (_LOSS, _BOTH),
            (_LOSS, PEAK),
        ]
        if name in (options.functions or [name])
    ]


def _measure(name: str, measure: str, scale: Scale, options: Options) -> dict[str, float]:
    if not uses_kernel(scale.random(1)):
        raise OSError(f"nonlin has no kernels on {scale.device}; they need Triton 3.6 or later.")
    if name == _LOSS:
        head = Head(scale.tokens // 2, scale.features, scale.classes, torch.bfloat16, scale.device)
        steps = head.steps(1.0, options.compile)
        if measure == PEAK:
            return {key: head.beyond_gradients(step) for key, step in steps.items()}
        return replace(scale, queued=1).time(steps, options.seconds)
    functions, inputs = _contenders(name, scale)
    grad_output = torch.randn_like(inputs[0])
    # Inductor would otherwise reuse what is saved, and refuse to run one backward pass twice.
    with importlib.import_module("torch._functorch.config").patch(donated_buffer=False):
        if options.compile:
            functions["compile"] = compiled(
                functions["eager"],
                lambda f: _call(f, inputs, grad_output, measure)(),
                dynamic=False,
            )
        calls = {key: _call(each, inputs, grad_output, measure) for key, each in functions.items()}
    if measure == HELD:
        for call in calls.values():
            call()  # The first matrix product allocates a workspace.
        return {
            key: allocated(call, device=scale.device).held - grad_output.nbytes
            for key, call in calls.items()
        }
    if name != _BLOCK:
        calls["copy"] = _copy(inputs, measure, scale)
    return scale.time(calls, options.seconds)


def _call(
    function: Function, inputs: Sequence[Tensor], grad_output: Tensor, measure: str
) -> Callable[[], object]:
    if measure == _FORWARD:
        return functools.partial(function, *inputs)
    # Liger's backward writes into its inputs and into the gradient, so each has its own.
    leaves, grad_output = [each.clone().requires_grad_() for each in inputs], grad_output.clone()
    if measure == HELD:
        return functools.partial(function, *leaves)
    if measure == _BOTH:
        return lambda: torch.autograd.grad(function(*leaves), leaves, grad_output)
    result = function(*leaves)
    return lambda: torch.autograd.grad(result, leaves, grad_output, retain_graph=True)


def _copy(inputs: Sequence[Tensor], measure: str, scale: Scale) -> Callable[[], object]:
    """A copy that moves as many bytes as the pass has to read and write."""
    read, result = sum(each.numel() for each in inputs), inputs[0].numel()
    forward, backward = read + result, 2 * read + result
    moved = {_FORWARD: forward, _BACKWARD: backward, _BOTH: forward + backward}[measure]
    source = scale.random(moved // 2)
    return functools.partial(torch.empty_like(source).copy_, source)


def _contenders(name: str, scale: Scale) -> tuple[dict[str, Function], list[Tensor]]:
    """Functions of the same inputs, of which the first has the result's shape."""
    liger = _liger(scale)
    if name == _BLOCK:
        return _blocks(scale, liger)
    x = scale.random(scale.tokens, scale.width)
    if name == _NORM:
        functions = _norms(scale)
        if liger:
            functions["liger"] = lambda x, weight: liger.liger_rms_norm(x, weight, _EPS)
        return functions, [x, scale.random(scale.width)]
    workload = _POINTWISE.get(name, _FORMULA)
    functions = {"nonlin": workload.nonlin, "eager": workload.eager}
    if liger and name == "swiglu":  # Its GEGLU is the tanh form, which is another function.
        functions["liger"] = liger.liger_swiglu
    return functions, [x, torch.randn_like(x)] if name.endswith("glu") else [x]


def _liger(scale: Scale) -> Any:
    if scale.device == "cpu" or importlib.util.find_spec("liger_kernel") is None:
        return None
    return importlib.import_module("liger_kernel.transformers.functional")


def _norms(scale: Scale) -> dict[str, Function]:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        return nonlin.rms_norm(x, scale.width, weight, _EPS, round_first=True)

    return {"nonlin": ours, "eager": _of_weights(LlamaRMSNorm(scale.width, _EPS))}


def _blocks(scale: Scale, liger: Any) -> tuple[dict[str, Function], list[Tensor]]:
    def block(unit: Function) -> Function:
        return lambda x, gate, up, down: F.linear(unit(F.linear(x, gate), F.linear(x, up)), down)

    ours = nonlin.nn.FeedForward(scale.features, scale.width, "silu", gated=True, bias=False)
    functions = {"nonlin": _of_weights(ours), "eager": block(_POINTWISE["swiglu"].eager)}
    if liger:
        functions["liger"] = block(liger.liger_swiglu)
    weights = [each.detach().to(scale.device, torch.bfloat16) for each in ours.parameters()]
    return functions, [scale.random(scale.tokens, scale.features), *weights]


def _of_weights(module: torch.nn.Module) -> Function:
    """The module as a function of its input and its parameters."""
    names = [name for name, _ in module.named_parameters()]
    return lambda x, *weights: torch.func.functional_call(
        module, dict(zip(names, weights, strict=True)), x
    )


def _each_pass(figure: PerCell) -> PerCell:
    return where(figure, function=_POINTWISE.__contains__, measure=lambda each: each != _BOTH)


def _over_eager(function: str, bound: float) -> Target:
    figure = where(ratio("eager", "nonlin"), function=function, measure=_BOTH)
    return at_least(bound, f"{function} over eager, {_BOTH}", figure)


GPU = Suite(
    "gpu",
    f"bfloat16 on the GPU, {Scale.tokens:,} tokens by {Scale.width:,}; targets are for an H100",
    gpu_cases,
    [
        at_least(0.9, "share of a copy's bandwidth, worst", _each_pass(ratio("copy", "nonlin"))),
        at_least(1, "speed-up over torch.compile, worst", _each_pass(ratio("compile", "nonlin"))),
        at_least(1, "speed-up over Liger, worst", _each_pass(ratio("liger", "nonlin"))),
        _over_eager("swiglu", 1.6),
        _over_eager(_FORMULA.name, 3),
        _over_eager(_NORM, 4),
        _over_eager(_BLOCK, 1),
        at_least(
            1, f"{_LOSS} over Liger", where(ratio("liger", "nonlin"), function=_LOSS, measure=_BOTH)
        ),
        # Two hidden tensors of eager's four, and a little for the allocator's rounding.
        at_most(
            0.51, f"{_BLOCK}'s memory over eager's", where(ratio("nonlin", "eager"), measure=HELD)
        ),
    ],
)
