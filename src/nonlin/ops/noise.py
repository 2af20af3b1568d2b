"""Formulas that draw a random number for each element, seeded from torch's generator."""

import hashlib
import math
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, accelerator, cuda

from nonlin.formula import Formula
from nonlin.formula.formula import X
from nonlin.formula.graph import Node, substitute, where
from nonlin.kernels.launcher import launch_into

SEEDS = (Node("parameter", value="first seed"), Node("parameter", value="second seed"))
NOISE = Node("noise", *SEEDS)
RATE = Node("parameter", value="drop rate")

# A parameter, because the rate would be rounded to 16 bits before a comparison with an input.
_DRAWN = Node("parameter", value="noise")
_OFFSETS = (Node("input", value="row offset"), Node("input", value="column offset"))
_NOISE_ALONE = Formula([X, *SEEDS], [NOISE])

# Constant tensors of distinct numbers. Each stream fills its own, so none is read too early.
_SEED_TABLES: dict[torch.Stream, Tensor] = {}


def draw_seeds(beside: Tensor) -> Sequence[Any]:
    """Values for SEEDS: floats on the CPU, and tensors on the GPU that `beside` is on."""
    if beside.is_cpu:
        return torch.rand(2, dtype=torch.float32, device=beside.device).tolist()
    return _draw_gpu_seeds(beside.device)


def _draw_gpu_seeds(device: torch.device) -> Sequence[Tensor]:
    """Two elements of a constant table, which the generator's state selects without a launch.

    A CUDA graph needs new seeds at each replay, so during capture a launch draws them. The table
    lets both cases use one kernel. With float seeds, capture would have to load another kernel
    than the warm-up did, and CUDA may refuse that.
    """
    generator = cuda.default_generators[device.index]
    stream = accelerator.current_stream(device.index)
    # Older torch has only `set_offset`, which is not atomic and makes cuDNN reseed its RNNs.
    if not hasattr(generator, "philox_state") or stream.is_capturing():
        return torch.rand(2, dtype=torch.float32, device=device).unbind()
    if (table := _SEED_TABLES.get(stream)) is None:
        with torch.inference_mode(False):
            table = _SEED_TABLES[stream] = torch.arange(
                4 * 2**16, dtype=torch.float32, device=device
            )
    seed, offset, _ = generator.philox_state(4)
    state = struct.pack("<qq", seed.item(), offset.item())
    first, second = struct.unpack("<HH", hashlib.blake2b(state, digest_size=4).digest())
    # Triton specialises on alignment. As after `unbind`, only the first is aligned to 16 bytes.
    return table[4 * first], table[4 * second + 1]


def dropped(formula: Formula) -> Formula:
    """The formula followed by dropout, with RATE and SEEDS as further variables."""
    if "dropped" not in formula.cache:
        body = formula.body * where(NOISE < RATE, 0, 1 / (1 - RATE))
        formula.cache["dropped"] = Formula([*formula.variables, RATE, *SEEDS], [body])
    return formula.cache["dropped"]


def as_input(formula: Formula, values: Sequence[Any], like: Tensor) -> tuple[Formula, list[Any]]:
    """For the fallback: the formula and values, with the same random numbers as an extra tensor."""
    if "noise as input" not in formula.cache:
        body = substitute(formula.body, {NOISE: _DRAWN})
        formula.cache["noise as input"] = Formula([*formula.variables, _DRAWN], [body])
    numbers = torch.empty(like.shape, dtype=torch.float32, device=like.device)
    seeds = [values[formula.variables.index(seed)] for seed in SEEDS]
    launch_into(_NOISE_ALONE, (numbers, *seeds), (numbers,))
    return formula.cache["noise as input"], [*values, numbers]


def with_offsets(
    formula: Formula, shape: Sequence[int], trailing: int
) -> tuple[Formula, list[Tensor]]:
    """For a kernel that runs on slices of a matrix: the formula with two offset inputs added.

    Also returns their values, a column and a row whose sum is each element's flat index in the
    whole matrix. The new inputs go before the last `trailing` variables.
    """
    if (key := (with_offsets, trailing)) not in formula.cache:
        assert formula.noise is not None
        placed = {formula.noise: Node("noise", *formula.noise.args, *_OFFSETS)}
        variables = list(formula.variables)
        variables[len(variables) - trailing : len(variables) - trailing] = _OFFSETS
        formula.cache[key] = Formula(variables, [substitute(e, placed) for e in formula.outputs])
    starts = torch.arange(0, math.prod(shape), shape[-1], device="cpu")[:, None]
    offsets = starts, torch.arange(shape[-1], device="cpu")[None]
    return formula.cache[key], [each.int().view(torch.float32) for each in offsets]
