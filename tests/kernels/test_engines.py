"""The engine of a product follows from the processor, the threads and the sizes."""

from unittest import mock

import pytest
import torch

from nonlin.bench.conditions import using_threads
from nonlin.kernels.cpu import binding
from nonlin.kernels.cpu.target import Target
from nonlin.kernels.matmul import engines

X86 = "x86_64-unknown-linux-gnu"
ZEN_3 = Target(X86, "znver3", "+sse4a,-avx512f,-avx512f", 8)
ZEN_5 = Target(X86, "generic", "+sse4a,+avx512f", 16)
ZEN_5_WITH_AVX2 = Target(X86, "znver5", "+sse4a,+avx512f,-avx512f", 8)
XEON = Target(X86, "icelake-server", "-sse4a,+avx512f", 16)
APPLE = Target("arm64-apple-darwin", "apple-m1", "+neon", 4)


def engine(processor, threads, *sizes):
    with mock.patch.object(binding, "host", lambda: processor), using_threads(threads):
        return engines.engine_for(*sizes)


@pytest.mark.parametrize(
    ("processor", "threads", "rows", "expected"),
    [
        (ZEN_5, 1, 1024, "generated"),
        (ZEN_5, 32, 1024, "onednn"),
        (ZEN_5, 2, 1, None),
        (ZEN_5_WITH_AVX2, 2, 1024, "generated"),
        (ZEN_5_WITH_AVX2, 32, 1024, None),
        (ZEN_3, 2, 128, "generated"),
        (ZEN_3, 1, 128, None),
        (ZEN_3, 2, 1024, "generated"),
        (ZEN_3, 32, 128, None),
        (XEON, 2, 128, None),
        (APPLE, 2, 128, None),
        (None, 2, 128, None),
    ],
)
def test_each_engine_runs_where_it_is_known_to_gain(processor, threads, rows, expected):
    assert engine(processor, threads, rows, 768, 3072) == expected


def test_torchs_settings_are_obeyed():
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert engine(ZEN_5, 32, 1024, 768, 768) is None
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert engine(ZEN_5, 2, 1024, 768, 768) is None
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
