"""The line of code that goes with a finding."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nonlin.activations.registry import get
from nonlin.health.findings import Finding
from nonlin.health.layer import Layer
from nonlin.health.propagation import gain, moments, variance_map

INIT = "nonlin.init_(model)  # erases the weights"
SLOWER = "train at a tenth of the learning rate"
KEEP = (
    "optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1)"
    "  # keeps the weights: continue at a low learning rate, with weight decay"
)
LEAK = f"nonlin.swap(model, 'relu', 'leaky_relu')  # keeps the weights; then {SLOWER}"
ROLL_BACK = f"# Go back to a checkpoint from before that step, and {SLOWER}."
TRAIN = "model.train()"
RECURRENT = (
    "[each.reset_parameters() for each in model.modules()"
    " if isinstance(each, torch.nn.RNNBase | torch.nn.RNNCellBase)]  # erases their weights"
)
BALANCE = "# Start the router's weights small and its bias at zero, and add a load-balancing loss."
SCALE = "# Divide the scores by √(head size), or normalise what they are computed from."
ASSIGN = "# Keep the result, as in x = relu(x)."
DETACH_LESS = "# Detach the state between sequences, and not between their steps."
ONE_CLASS = "# Give the model two outputs, or one with binary_cross_entropy_with_logits."
CLASS_DIMENSION = "# Pass dim=-1."
LOGARITHM = "# Use log_softmax in place of softmax."
LOG_SOFTMAX = "# Use cross_entropy, or apply log_softmax to the output."
SMALLER_HEAD = "# Scale the last layer's weights down, or normalise its input."
CLEAN_DATA = "x = torch.nan_to_num(x, nan=0.0, posinf=0.0, neginf=0.0)"
TRACE = "torch.autograd.set_detect_anomaly(True)  # names the operation in the next backward"


def with_lower_lr(finding: Finding) -> Finding:
    """Add a lower learning rate to the remedy, unless it has one."""
    if finding.lowers_lr:
        return finding
    return replace(finding, remedy=f"{finding.remedy}; then {SLOWER}", lowers_lr=True)


def standardise(mean: float, deviation: float) -> str:
    digits = 3 + max(0, math.ceil(math.log10(abs(mean) / deviation))) if mean else 3
    return f"x = (x {'-' if mean >= 0 else '+'} {abs(mean):.{digits}g}) / {deviation:.3g}"


def remove(activation: str, module: str, is_module: bool) -> str:
    if is_module and module:
        return f"model.set_submodule({module!r}, torch.nn.Identity())"
    return f"# Remove the last {activation} in {module or 'the model'}."


def restore_gradient(function: str | None, is_flat: bool) -> str:
    if function is None:
        return "# Look for a factor of zero, a mask or a clamp between these layers and the loss."
    if is_flat:
        return f"# Remove {function}, or pass the gradient on: x + (x.{function}() - x).detach()"
    return f"# Remove {function}. To freeze these layers on purpose, call requires_grad_(False)."


def reinitialise(main_path: Sequence[Layer], layers: Sequence[Layer]) -> str:
    """Call `init_`, after a swap to ReLU if no gain makes the activation work at this depth."""
    if not main_path:
        return INIT
    ((name, depth),) = Counter(layer.activation for layer in main_path).most_common(1)
    if main_path[0].site.curve.shape.frequency or _is_stable(name, depth):
        return INIT
    return f"{swap(name, 'relu', main_path, layers)}; {INIT}"


def swap(old: str, new: str, main_path: Sequence[Layer], layers: Sequence[Layer]) -> str:
    """A call of `nonlin.swap` that leaves out gates and the output activation."""
    inner = [layer.module for layer in main_path if layer.activation == old]
    is_all = len(inner) == sum(layer.activation == old for layer in layers)
    only = "" if is_all else f", layers=lambda name: name in {list(dict.fromkeys(inner))}"
    return f"nonlin.swap(model, {old!r}, {new!r}{only})"


def _is_stable(name: str, depth: int) -> bool:
    """Whether, with its gain, the gradient and a variance error change under 30-fold in `depth`."""
    try:
        activation = get(name)
        per_layer = gain(activation) ** 2 * moments(activation).slope_mean_square
        drift = (variance_map(activation, 1.01) - 1) / 0.01
    except (ValueError, TypeError):  # It has parameters without defaults, or no finite moments.
        return True
    if per_layer == 0:
        return False
    return abs(math.log(per_layer)) * depth / 2 < math.log(30) and drift < 30 ** (1 / depth)
