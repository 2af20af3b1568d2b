"""Kernels compiled for real GPUs, and launches as far as the driver. Nothing runs."""

import gc
import re

import pytest
import torch
from triton.compiler import CompiledKernel

import nonlin
from support.gpus import TARGETS, compiled_for

pytestmark = pytest.mark.cpu_only


def bfloat16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def rms_norm(x, weight):
    return nonlin.rms_norm(x, weight.shape, weight, round_first=True)


KINDS = {
    "pointwise": lambda: (nonlin.gelu, bfloat16(4096)),
    "float32": lambda: (nonlin.mish, torch.empty(4096, requires_grad=True)),
    "float16": lambda: (nonlin.elu, bfloat16(4096).half()),
    "odd length": lambda: (nonlin.silu, bfloat16(4099)),
    "gated": lambda: (nonlin.swiglu, bfloat16(4096), bfloat16(4096)),
    "packed": lambda: (lambda x: nonlin.swiglu(x, layout="first"), bfloat16(4, 2 * 1000)),
    "by column": lambda: (nonlin.swish, bfloat16(64, 768), bfloat16(768)),
    "by channel": lambda: (nonlin.swish, bfloat16(2, 3, 512), bfloat16(3, 1)),
    "dropout": lambda: (nonlin.dropout, bfloat16(4096)),
    "rms_norm": lambda: (rms_norm, bfloat16(4, 4096), bfloat16(4096)),
    "long rms_norm": lambda: (rms_norm, bfloat16(4, 14336), bfloat16(14336)),
    "layer_norm": lambda: (
        lambda x, *weights: nonlin.layer_norm(x, 768, *weights),
        *[bfloat16(*shape) for shape in ((4, 768), (768,), (768,))],
    ),
    "long layer_norm": lambda: (
        lambda x, *weights: nonlin.layer_norm(x, 14336, *weights),
        *[bfloat16(*shape) for shape in ((4, 14336), (14336,), (14336,))],
    ),
    "longer rms_norm": lambda: (rms_norm, bfloat16(4, 20000), bfloat16(20000)),
    "long softmax": lambda: (nonlin.softmax, bfloat16(2, 32000)),
    "library sine": lambda: (nonlin.snake, bfloat16(4096)),
}


@pytest.fixture(scope="module", params=TARGETS)
def driver(request):
    with compiled_for(request.param) as driver:
        yield driver


def both_passes(driver, function, *inputs):
    driver.launches.clear()
    result = function(*inputs)
    torch.autograd.grad(result, inputs, torch.empty_like(result))
    assert len(driver.launches) == 2
    return list(driver.launches)


def accesses(launch):
    return set(re.findall(r"\b(?:ld|st)\.global\S*", launch.assembly))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_compiles_to_wide_accesses_and_ieee_arithmetic(kind, driver):
    for launch in both_passes(driver, *KINDS[kind]()):
        if driver.target.backend == "hip":
            assert re.search(r"_load_dwordx[24]", launch.assembly)
            assert not re.search(r"v_(sin|cos|exp|log)_f32", launch.assembly)
            continue
        wide = {"ld.global.v4.b32", "st.global.v4.b32"}
        # A last block, parameters, their sums, seeds, or the library's table.
        has_narrow_ones = kind in (
            "odd length",
            "by column",
            "by channel",
            "dropout",
            "library sine",
        )
        assert accesses(launch) >= wide if has_narrow_ones else accesses(launch) == wide
        # The rough quotients of expansions are the only estimates.
        assembly = launch.assembly
        if "fast_dividef" in launch.kernel.src.fn.src:
            assert kind in (
                "pointwise",
                "float32",
                "odd length",
                "gated",
                "packed",
                "by column",
                "by channel",
            )
            assembly = assembly.replace("div.approx.ftz.f32", "")
        # Without a stated rounding, ptxas may fuse a product and a sum.
        assert not re.search(r"\.approx|div\.full|\b(add|sub|mul)\.f32", assembly)
        if kind != "library sine":  # For huge angles it has a table, and a stack.
            assert ".ftz" not in assembly
            registers, stack = launch.registers_and_stack()
            assert registers <= 128
            assert stack == 0


@pytest.mark.parametrize("name", ["relu", "hardtanh", "silu"])
def test_no_minimum_or_maximum_drops_a_nan(name):
    with compiled_for("sm_90") as driver:
        nonlin.get(name)(torch.empty(64))
    assert not re.search(r"\b(min|max)\.f32", driver.launches[0].assembly)


def test_llamas_rounding_before_the_weight_is_not_optimised_away():
    with compiled_for("sm_90") as driver:
        rms_norm(bfloat16(4, 4096), torch.empty(4096))  # The result is float32.
    assert "cvt.rn.bf16" in driver.launches[0].assembly


def test_sizes_and_numbers_compile_nothing_new():
    with compiled_for("sm_90") as driver:
        for size, alpha in [
            (8, 1.5),
            (16, 0.0),
            (2**20, 0.3),
            (1, 2.0),
            (1001, 1e50),
            (2**20 + 2, 0.1),
        ]:
            nonlin.elu(torch.empty(size), alpha)
        for rows in (2, 16, 17, 1000):
            nonlin.softmax(torch.empty(rows, 600 + 8 * (rows % 7)))
    kernels = [launch.kernel.metadata.hash for launch in driver.launches]
    assert [len(set(kernels[part])) for part in (slice(3), slice(3, 6), slice(6, 10))] == [1, 1, 1]


def test_an_unaligned_pointer_never_gets_the_aligned_kernel():
    memory = torch.empty(4100)
    with compiled_for("sm_90") as driver:
        for start in (1, 0, 0, 1, 4):
            nonlin.tanh(memory[start : start + 4096])
    is_wide = ["ld.global.v4.b32" in accesses(launch) for launch in driver.launches]
    assert is_wide == [False, True, True, False, True]


def test_a_repeated_launch_passes_what_triton_itself_did_on_the_current_stream():
    x = torch.empty(5000)
    with compiled_for("sm_90") as driver:
        driver.device = 3  # Not the tensor's device, whose index is None.
        for driver.stream in ("first", "second"):
            nonlin.elu(x, 0.5, inplace=True)
        assert driver.device == 3
    first, second = driver.launches
    assert [(each.device, each.stream) for each in driver.launches] == [
        (None, "first"),
        (None, "second"),
    ]
    assert first.grid == second.grid
    assert all(a is b or a == b for a, b in zip(first.arguments, second.arguments, strict=True))


def test_a_formulas_own_division_is_correctly_rounded():
    with compiled_for("sm_90") as driver:
        nonlin.get("x / (1 + abs(x))")(bfloat16(64))
    assert set(re.findall(r"\bdiv\.\S*f32", driver.launches[0].assembly)) == {"div.rn.f32"}


@pytest.mark.skipif(not hasattr(CompiledKernel, "__del__"), reason="This Triton unloads nothing.")
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_kernel_is_unloaded_with_its_formula_unless_a_graph_may_replay_it(is_captured):
    with compiled_for("sm_90") as driver:
        function = nonlin.activation(lambda x: x * 1.2345)
        for driver.is_capturing in (False, is_captured):
            function(torch.empty(64))
        del function
        nonlin.relu(torch.empty(64))  # Triton holds on to the latest function.
        driver.launches.clear()
        gc.collect()
        assert len(driver.modules) == 1 + is_captured


def test_rocm_keeps_64_bit_addresses_in_a_large_storage():
    far_rows = torch.empty(2**31 + 2**20, dtype=torch.bfloat16).as_strided((3, 40), (2**30, 1))
    with compiled_for("gfx942") as driver:
        nonlin.relu(far_rows)
    assert "global_load" in driver.launches[0].assembly
    assert "buffer_load" not in driver.launches[0].assembly
