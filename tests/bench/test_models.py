import torch

from nonlin.bench import Options
from nonlin.bench.models import Subject, model_cases, model_targets
from nonlin.bench.suite import HELD, INFERENCE, Cell
from nonlin.workloads.inputs import Sizes

TOKENS, WIDTH, HIDDEN = 512, 64, 1024


def block():
    layers = torch.nn.Linear(WIDTH, HIDDEN), torch.nn.GELU(), torch.nn.Linear(HIDDEN, WIDTH)
    return torch.nn.Sequential(*layers), torch.randn(TOKENS, WIDTH)


def test_held_memory_is_what_the_shapes_say():
    subject = Subject("block", f"{__file__}:block", Sizes(), ((HELD, 1.0),), "torch")
    (case,) = model_cases(Options(compile=False), [subject])
    hidden_tensors = {name: held // (TOKENS * HIDDEN * 4) for name, held in case.measure().items()}
    assert hidden_tensors == {"eager": 2, "nonlin": 1}


def test_memory_should_be_below_its_bound_and_speed_above():
    targets = model_targets([Subject("a", "", Sizes(), ((HELD, 0.6), (INFERENCE, 2.5)), "torch")])
    cells = [
        Cell({"model": "a", "measure": HELD}, {"nonlin": 5, "eager": 10}),
        Cell({"model": "a", "measure": INFERENCE}, {"nonlin": 2, "eager": 4}),
        Cell({"model": "b", "measure": HELD}, {"nonlin": 9, "eager": 10}),
    ]
    figures = [target.figure(cells) for target in targets]
    assert figures == [0.5, 2]
    assert [t.is_met(figure) for t, figure in zip(targets, figures, strict=True)] == [True, False]
