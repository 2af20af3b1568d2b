import pytest
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

from nonlin.bench import SUITES, Options, feed_forward
from nonlin.bench.inference import inference_cases
from nonlin.bench.limit import multiply_adds
from nonlin.bench.suite import Cell


def test_the_useful_work_is_that_of_eagers_products_in_both_passes():
    x, weight = torch.ones(1, 1, 3, 5), torch.ones(7, 5, requires_grad=True)
    assert multiply_adds(lambda: F.gelu(F.linear(x, weight)).sum().backward()) == 2 * 3 * 5 * 7
    assert multiply_adds(lambda: F.scaled_dot_product_attention(x, x, x)) == 2 * 3 * 3 * 5


def test_each_target_of_the_blocks_gets_its_figure():
    cases = feed_forward.block_cases(
        [feed_forward.Size(1024, 16), feed_forward.Size(8, 16)], Options(compile=False, seconds=0)
    )
    cells = [Cell(case.labels, case.measure()) for case in cases]
    assert all(target.figure(cells) > 0 for target in SUITES["feed-forward"].targets)


def test_a_runtime_runs_the_same_model(tmp_path):
    pytest.importorskip("onnxruntime")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    (case,) = inference_cases(Options(compile=False, seconds=0), [str(tmp_path)])
    assert set(case.measure()) >= {"nonlin", "eager", "onnxruntime", "limit"}
