"""`init_`: each layer's weights, scaled for the activation that follows it."""

import functools
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn

from nonlin.formula import Formula
from nonlin.health.batches import each_batch, split, unwrapped
from nonlin.health.curve import Curve
from nonlin.health.gaussian import normal_means
from nonlin.health.inline import Found
from nonlin.health.origins import Weights
from nonlin.health.walker import Walker
from nonlin.models.acceleration import require_module
from nonlin.models.naming import name_of
from nonlin.workloads.inputs import Inputs, Sizes, make_inputs
from nonlin.workloads.preserving import preserved

_SIDES = (32, *range(1, 32), *range(33, 65), 84, 96, 100, 128, 224, 256)
_FIRST_LAYERS = (nn.Embedding, nn.Linear, nn.modules.conv._ConvNd)


def init_(model: nn.Module, inputs: object = None) -> nn.Module:
    """Draw new weights for the linear and convolutional layers, in place, and return the model.

    Each gets normal weights of deviation `gain / √fan_in` and no bias, where the gain is that of
    the activation that follows it, or 1. Layers that end the N residual branches get 1 / √N.
    Those before a sine get SIREN's weights.
    Frozen weights, embeddings and what is tied to them stay as they are.

    The model runs once, to show what follows what. `inputs` is a batch for that, and without one
    its shape is guessed from the first layer.
    """
    require_module(model, "init_")
    root = unwrapped(model)
    with torch.inference_mode(False), torch.enable_grad(), preserved(model):
        pairing = _Pairing(model.eval())
        with pairing.hooked(root):
            if inputs is None:
                _run_on_a_guess(pairing, root)
            else:
                pairing.run(root, split(next(each_batch(inputs)), root)[0])
    tables = nn.Embedding | nn.EmbeddingBag
    done = {id(each.weight) for each in model.modules() if isinstance(each, tables)}
    layers = [each for each in pairing.origins.layers if each.weight.requires_grad]
    if not layers:
        raise ValueError("init_ found no linear or convolutional layer with trainable weights.")
    branches = sum(each.ends_branch for each in layers)
    # Worked out in full first, so that an activation without a gain leaves the model untouched.
    first = pairing.origins.layers[0]
    gains = {each: _gain(curve, each, each is first) for each, curve in pairing.following.items()}
    with torch.no_grad():
        for layer in layers:
            if id(layer.weight) not in done:
                done.add(id(layer.weight))
                gain = gains.get(layer, branches**-0.5 if layer.ends_branch else 1.0)
                _draw(layer, gain, resets_scale=layer in gains)
    return model


def _draw(layer: Weights, gain: float, resets_scale: bool) -> None:
    layer.weight.normal_(0, gain / layer.fan_in**0.5)
    for tensors, value in ((layer.biases, 0), (layer.scales if resets_scale else [], 1)):
        for tensor in tensors:
            if tensor.requires_grad:
                tensor.fill_(value)


class _Pairing(Walker):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.following: dict[Weights, Curve] = {}

    def run(self, root: nn.Module, inputs: Inputs) -> None:
        self.following = {}
        self.begin(root, inputs.args, inputs.kwargs)
        try:
            self.end(root, root(*inputs.args, **inputs.kwargs))
        finally:
            self.abandon()

    def visit(self, name: str, found: Found) -> None:
        if found.origin and found.origin.weights:
            whole = Curve.of(found.whole)
            curve = whole if whole.shape.frequency else Curve.of(found.call)
            self.following.setdefault(found.origin.weights, curve)


def _gain(curve: Curve, layer: Weights, is_first: bool) -> float:
    """A sine's is that of Sitzmann et al. (2020), whose first layer sets the frequencies."""
    if frequency := curve.shape.frequency:
        return (3 * layer.fan_in) ** -0.5 if is_first and frequency > 1.5 else 2**0.5 / frequency
    return _gain_of_formula(curve.formula, tuple(map(float, curve.parameters)))


@functools.lru_cache(maxsize=256)
def _gain_of_formula(formula: Formula, values: tuple[float, ...]) -> float:
    curve = Curve(formula, [torch.tensor(each, device="cpu").numpy() for each in values])
    (mean_square,) = normal_means(lambda z: curve(z)[None] ** 2)
    if not mean_square > 0:
        raise ValueError(
            f"{name_of(formula)} has no gain: it is zero or undefined on normal inputs."
        )
    return float(mean_square**-0.5)


def _run_on_a_guess(pairing: _Pairing, root: nn.Module) -> None:
    for guess in _guesses(root):
        # The model may refuse a wrong shape in any way.
        with suppress(Exception):
            return pairing.run(root, split(guess, root)[0])
    raise ValueError(
        f"init_ cannot tell what input {type(root).__name__} takes. "
        "Give it a batch, as in nonlin.init_(model, x)."
    )


def _guesses(model: nn.Module) -> Iterator[Inputs]:
    dtype = next((each.dtype for each in model.parameters()), torch.float32)
    first = next((each for each in model.modules() if isinstance(each, _FIRST_LAYERS)), None)
    if not hasattr(model, "main_input_name"):
        for shape in _sample_shapes(first):
            yield Inputs((torch.zeros(2, *shape, dtype=dtype, requires_grad=True),))
    with suppress(ValueError):
        yield make_inputs(model, Sizes(2, 4)).map(lambda tensor: tensor.to(dtype))


def _sample_shapes(first: nn.Module | None) -> Iterator[tuple[int, ...]]:
    if isinstance(first, nn.Linear):
        yield (first.in_features,)
    elif isinstance(first, nn.modules.conv._ConvNd):
        rank = len(first.kernel_size)
        for side in (each for each in _SIDES if each**rank <= 2**18):
            yield first.in_channels, *[side] * rank
            yield (first.in_channels * side**rank,)
