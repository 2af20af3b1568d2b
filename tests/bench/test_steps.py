from transformers import GPT2Config, GPT2LMHeadModel

from nonlin.bench import SUITES, Options
from nonlin.bench.result import SuiteResult
from nonlin.bench.steps import Step, step_suite
from nonlin.bench.suite import Cell
from nonlin.loading.training import Recipe

PEAKS = {"eager": 8, "nonlin": 2, "compile": 4, "nonlin + compile": 3}


def test_each_target_judges_the_peak_of_its_own_step():
    suite = SUITES["steps"]
    cells = [
        Cell({"model": "distilgpt2", "measure": "peak memory"}, PEAKS),
        Cell({"model": "SmolLM2, LoRA", "measure": "peak memory"}, {"eager": 10, "nonlin": 5}),
    ]
    verdicts = SuiteResult.judge(suite, cells).verdicts
    assert [(each.target.split(":")[0], each.measured, each.met) for each in verdicts] == [
        ("distilgpt2", 0.25, True),
        ("SmolLM2, LoRA", 0.5, False),
        ("nonlin + compile", 0.75, False),
    ]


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
