"""The language model."""

import math

import numpy as np
import pytest
import torch

import nonlin
from nonlin.studies.candidate import candidate
from nonlin.studies.tasks import make_task
from nonlin.studies.transformer import Transformer

pytestmark = pytest.mark.cpu_only

# Each line of four characters holds two bits.
TEXT = "".join(np.random.default_rng(0).choice(["abc\n", "déf\n", "ghi\n", "jkl\n"], 1500))
SMALL = {"width": 16, "layers": 1, "context": 8}


def test_it_learns_what_can_be_learned_and_no_more(tmp_path):
    (file := tmp_path / "book.txt").write_text(TEXT, encoding="utf-8")
    options = SMALL | {"steps": 60, "seeds": 2, "lrs": [0.03]}
    report = nonlin.compare(file, activations=["gelu", "swiglu"], **options)
    first, second = report.entries
    assert 0.48 < first.test <= second.test < 0.7
    assert first.parameters == pytest.approx(second.parameters, rel=0.01)
    assert first.curve[0][1] > first.curve[-1][1]
    entropy = 2 / 4 + 3 / 4 * math.log2(16)
    assert np.mean(make_task(file, None, SMALL).guess) == pytest.approx(entropy, rel=0.01)


def test_plain_and_gated_models_share_all_other_weights():
    plain, gated = (
        Transformer(candidate(n), 1, 9, 16, 2, 8).state_dict() for n in ("relu", "geglu")
    )
    shared = [name for name in plain if "feed_forward" not in name]
    assert len(shared) > 10
    assert all(torch.equal(plain[name], gated[name]) for name in shared)


def test_a_windows_file_is_the_same_text(tmp_path):
    (tmp_path / "a").write_bytes(TEXT.encode())
    (tmp_path / "b").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (
        make_task(tmp_path / "a", None, SMALL).settings
        == make_task(tmp_path / "b", None, SMALL).settings
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"Hello", {}, "too short: 5 characters"),
        (b"a" * 9000, {}, "repeats one character"),
        (TEXT.encode("utf-16-le"), {}, "not utf-8 text"),
        (TEXT.encode(), {"width": 40}, "multiple of 16"),
        (TEXT.encode(), {"hidden": 40}, "text file takes no 'hidden'"),
    ],
    ids=range(5),
)
def test_an_unfit_text_is_refused(content, options, message, tmp_path):
    (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        nonlin.compare(tmp_path / "book.txt", **options)
