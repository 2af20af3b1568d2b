import torch

from nonlin.bench import Options
from nonlin.bench.loss import LOSS, Head, loss_cases
from nonlin.bench.suite import Cell

SMALL = Head(tokens=512, width=8, classes=1024)


def test_the_contenders_give_the_same_gradients():
    found = {name: step() for name, step in SMALL.steps(0.5, compile=False).items()}
    for gradients in found.values():
        torch.testing.assert_close(gradients, found["eager"])


def test_memory_is_counted_in_mebibytes():
    cases = loss_cases(Options(compile=False, seconds=0), SMALL)
    assert 0.5 <= LOSS.targets[0].figure([Cell(each.labels, each.measure()) for each in cases]) < 1
