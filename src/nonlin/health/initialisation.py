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
from nonlin.health.inline import FoundActivation
from nonlin.health.origins import Weights
from nonlin.health.walker import Walker
from nonlin.models.acceleration import require_module
from nonlin.models.naming import name_of
from nonlin.workloads.inputs import Inputs, Sizes, make_inputs
from nonlin.workloads.preserving import preserved

_IMAGE_SIZES = (32, *range(1, 32), *range(33, 65), 84, 96, 100, 128, 224, 256)
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_FIRST_LAYERS = (nn.Embedding, nn.Linear, *_CONVOLUTIONS)


def init_(model: nn.Module, inputs: object = None) -> nn.Module:
    """Reinitialise the linear and convolutional layers, in place, and return the model.

    Each gets normal weights with standard deviation `gain / √fan_in`, and a zero bias. The gain is
    that of the activation after the layer, or 1. With N residual branches, the last layer of each
    has the gain 1 / √N. A layer before a sine is initialised as in SIREN. Frozen weights,
    embeddings and weights tied to embeddings are not changed.

    The model runs once, to find the activation after each layer. `inputs` is a batch for that run.
    Without it, the input shape is guessed from the first layer.
    """
    require_module(model, "init_")
    root = unwrapped(model)
    with torch.inference_mode(False), torch.enable_grad(), preserved(model):
        finder = _ActivationFinder(model.eval())
        with finder.hooked(root):
            if inputs is None:
                _run_on_a_guess(finder, root)
            else:
                finder.run(root, split(next(each_batch(inputs)), root)[0])
    embeddings = nn.Embedding | nn.EmbeddingBag
    done = {id(each.weight) for each in model.modules() if isinstance(each, embeddings)}
    layers = [each for each in finder.origins.layers if each.weight.requires_grad]
    if not layers:
        raise ValueError("init_ found no linear or convolutional layer with trainable weights.")
    branches = sum(each.ends_branch for each in layers)
    # All gains are computed first, so that an error leaves the model unchanged.
    first = finder.origins.layers[0]
    gains = {each: _gain(curve, each, each is first) for each, curve in finder.following.items()}
    with torch.no_grad():
        for layer in layers:
            if id(layer.weight) not in done:
                done.add(id(layer.weight))
                gain = gains.get(layer, branches**-0.5 if layer.ends_branch else 1.0)
                _initialise(layer, gain, resets_scale=layer in gains)
    return model


def _initialise(layer: Weights, gain: float, resets_scale: bool) -> None:
    layer.weight.normal_(0, gain / layer.fan_in**0.5)
    for tensors, value in ((layer.biases, 0), (layer.scales if resets_scale else [], 1)):
        for tensor in tensors:
            if tensor.requires_grad:
                tensor.fill_(value)


class _ActivationFinder(Walker):
    """Finds the activation that follows each layer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.following: dict[Weights, Curve] = {}

    def run(self, root: nn.Module, inputs: Inputs) -> None:
        self.following = {}
        self.begin(root, inputs.args, inputs.kwargs)
        try:
            self.end(root, root(*inputs.args, **inputs.kwargs))
        finally:
            self.reset()

    def on_activation(self, name: str, found: FoundActivation) -> None:
        if found.origin and found.origin.weights:
            outer_call = Curve.of(found.outer_call)
            curve = outer_call if outer_call.shape.frequency else Curve.of(found.call)
            self.following.setdefault(found.origin.weights, curve)


def _gain(curve: Curve, layer: Weights, is_first: bool) -> float:
    """A sine gets the gain of Sitzmann et al. (2020), whose first layer sets the frequencies."""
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


def _run_on_a_guess(finder: _ActivationFinder, root: nn.Module) -> None:
    for guess in _guesses(root):
        # A wrong shape can raise any exception.
        with suppress(Exception):
            return finder.run(root, split(guess, root)[0])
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
    elif isinstance(first, _CONVOLUTIONS):
        rank = len(first.kernel_size)
        for side in (each for each in _IMAGE_SIZES if each**rank <= 2**18):
            yield first.in_channels, *[side] * rank
            yield (first.in_channels * side**rank,)
