import pytest
import torch

from nonlin.measure.memory import (
    MemoryUse,
    allocated,
    allocated_in_phases,
    format_bytes,
    parse_bytes,
)

MIB = 2**20


def mebibytes(count):
    return torch.empty(count * MIB, dtype=torch.uint8)


def test_the_result_is_held_and_temporaries_reach_only_the_peak():
    def call():
        scratch = mebibytes(3)
        return scratch[:MIB].clone()

    assert allocated(call) == MemoryUse(held=MIB, peak=4 * MIB)


def test_the_second_stage_counts_for_the_peak_only():
    use = allocated(lambda: mebibytes(1), then=lambda _: mebibytes(2))
    assert use == MemoryUse(held=MIB, peak=3 * MIB)


def test_releasing_an_older_tensor_is_no_credit():
    older = []
    allocated(lambda: older.append(mebibytes(4)))

    def call():
        older.clear()
        return mebibytes(1)

    assert allocated(call) == MemoryUse(held=MIB, peak=MIB)


def test_what_autograd_saves_is_held():
    x = torch.ones(MIB // 4, requires_grad=True)
    assert allocated(lambda: x.sin().sin().sin()).held == 3 * MIB
    with torch.no_grad():
        assert allocated(lambda: x.sin().sin().sin()).held == MIB


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (1536, "1.5 KiB"), (654 * MIB, "654.0 MiB"), (1280 * MIB, "1.25 GiB")],
)
def test_format_bytes(count, text):
    assert format_bytes(count) == text


def test_each_phase_has_its_own_peak():
    def run(mark):
        kept = mebibytes(1)
        mebibytes(3)
        mark()
        del kept
        mebibytes(2)

    assert allocated_in_phases(run) == [MemoryUse(MIB, 4 * MIB), MemoryUse(0, 2 * MIB)]


def test_parse_bytes():
    texts = ("8GiB", "1.5 gb", "512MiB")
    assert [parse_bytes(text) for text in texts] == [2**33, 1_500_000_000, 2**29]
    for text in ("8", "8G", "0GiB", "-1GiB", "GiB"):
        with pytest.raises(ValueError, match="looks like"):
            parse_bytes(text)
