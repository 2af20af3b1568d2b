import torch

from nonlin.bench import BenchReport, Options
from nonlin.bench.loss import LOSS, Head, loss_cases
from nonlin.bench.result import SuiteResult
from nonlin.bench.suite import Cell

SMALL = Head(tokens=2048, width=8, classes=1024)


def test_the_contenders_give_the_same_gradients():
    found = {name: step() for name, step in SMALL.steps(0.5, compile=False).items()}
    for gradients in found.values():
        torch.testing.assert_close(gradients, found["eager"])


def test_the_report_prints_with_the_memory_of_one_chunk():
    cases = loss_cases(Options(compile=False, seconds=0), SMALL)
    result = SuiteResult.judge(LOSS, [Cell(each.labels, each.measure()) for each in cases])
    chunk_bytes = SMALL.tokens // 8 * SMALL.classes * 4
    assert chunk_bytes <= result.verdicts[0].measured < 2 * chunk_bytes
    assert "64.0 MiB" in str(BenchReport({}, [result]))
