from transformers import GPT2Config, GPT2LMHeadModel

from nonlin.bench import SUITES, Options
from nonlin.bench.steps import Step, step_suite
from nonlin.bench.suite import Cell
from nonlin.workloads.training import Recipe


def test_each_target_judges_the_peak_of_its_own_step():
    suite = SUITES["steps"]
    cases = suite.cases(Options())
    cells = [Cell(case.labels, {"nonlin": n, "eager": 1}) for n, case in enumerate(cases)]
    assert [target.figure(cells) for target in suite.targets[:5]] == [0, 2, 4, 6, 8]
    assert [target.bound for target in suite.targets[:5]] == [0.30, 0.42, 0.42, 0.20, 0.30]


def test_a_step_includes_the_head_and_the_loss(tmp_path):
    config = GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=4000)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    suite = step_suite([Step("tiny", str(tmp_path), Recipe(4, 128, lora=True), 1.0)])
    peak, time = cells = [
        Cell(c.labels, c.measure()) for c in suite.cases(Options(compile=False, seconds=0))
    ]
    assert peak.values["eager"] > 3 * (4 * 128 * 4000 * 4)
    assert suite.targets[0].is_met(suite.targets[0].figure(cells))
    assert time.unit == "s" and set(time.values) == {"nonlin", "eager", "limit"}
