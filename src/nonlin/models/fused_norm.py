"""The forward of an accelerated norm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.models.norms import Norm, find_norm, shaken_specimen
from nonlin.models.patch import leaf_forward
from nonlin.models.settings import Settings
from nonlin.models.tally import noted
from nonlin.models.verdict import Unsuitable
from nonlin.ops import uses_kernel
from nonlin.ops.guard import records

# A norm without weights may meet a new width at every call.
_MOST_CASES = 64


@dataclass(frozen=True)
class FusedNorm:
    """A patch that runs a norm as one kernel, for as long as its settings hold."""

    settings: Settings
    min_elements: int
    # False where torch's is one operation too, and the kernel's gain is memory for backward.
    in_inference: bool = True

    def forward_for(self, original: type[nn.Module]) -> Callable[..., Any]:
        settings = self.settings
        # Cast orders and branches on a dtype show only in that dtype, so each mix is probed once.
        norms: dict[tuple[object, ...], Norm | None] = {}

        def attempt(module: nn.Module, x: Tensor) -> Tensor | None:
            parameters = {n: p for n, p in module._parameters.items() if p is not None}
            # In training mode, a checkpoint's two runs take the same way, with gradients or not.
            if not (self.in_inference or module.training or records([x, *parameters.values()])):
                return None
            if not uses_kernel(x, *parameters.values()) or not settings.hold_for(module):
                return None
            device, row = x.device.type, x.shape[-1:]
            autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
            described = [(name, p.dtype, p.shape) for name, p in parameters.items()]
            case = (x.dtype, row, device, autocast, module.training, *described)
            if case not in norms and len(norms) < _MOST_CASES:
                fits = row and all(p.shape == row for p in parameters.values())
                norms[case] = _probe(module, x) if fits else None
            if (norm := norms.get(case)) is None:
                return None
            return noted(norm.apply(x, parameters))

        return leaf_forward(original, self.min_elements, attempt)


def _probe(module: nn.Module, x: Tensor) -> Norm | None:
    # The specimen lives on the CPU, which cannot show what another device's autocast would do.
    if x.device.type != "cpu" and torch.is_autocast_enabled(x.device.type):
        return None
    with torch.inference_mode(False), torch.enable_grad():
        specimen = shaken_specimen(module)
        for name, parameter in specimen.named_parameters(recurse=False):
            parameter.data = parameter.data.to(module.get_parameter(name).dtype)
        try:
            found = find_norm(specimen, x.shape[-1], x.dtype)
        except Unsuitable:
            return None
    return None if found is None else found[0]
