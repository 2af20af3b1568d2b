"""More than one process."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import optuna
import pytest

import nonlin
from support.studies import QUICK, blobs, scores

pytestmark = pytest.mark.cpu_only

HERE = Path(__file__).parent

# Neither worker trains before both have claimed candidates.
SEARCHER = """
import glob, os, time, nonlin, nonlin.studies.sampling

def train(activation, seed, lr):
    open(f"{os.getpid()}.ready", "w").close()
    while len(glob.glob("*.ready")) < 2:
        time.sleep(0.05)
    text = getattr(activation, "activation", activation).name
    if seed == 1000:
        print(text)
    return len(text)

nonlin.studies.sampling._GROUP_SIZE = 2
nonlin.search(train, units=2, candidates=12, seeds=2, lrs=1, storage="sqlite:///study.db",
              higher_is_better=True)
"""


def test_a_ray_cluster_gives_the_results_of_one_process():
    # pytest's own folder has too long a path for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-P", HERE / "ray_worker.py", folder]
        # Ray leaves a token for its cluster in the home folder.
        environment = os.environ | {"PYTHONPATH": str(HERE.parent), "HOME": folder}
        output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    found = json.loads(output.splitlines()[-1])
    alone = nonlin.compare(*blobs(), activations=["relu", "x * tanh(x)", "swiglu"], **QUICK)
    assert found["report"] == json.loads(json.dumps(scores(alone)))
    assert found["nodes"] == ["127.0.0.1"]


def test_two_workers_share_one_study(tmp_path):
    (tmp_path / "worker.py").write_text(SEARCHER)
    command = [sys.executable, "worker.py"]
    workers = [
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for _ in "ab"
    ]
    try:
        first, second = (each.communicate(timeout=120)[0].splitlines() for each in workers)
    finally:
        for each in workers:
            each.kill()
    assert [each.returncode for each in workers] == [0, 0]
    assert first and second
    # Both may claim the last place at once.
    assert len(set(first + second)) == len(first + second) in (12, 13)
    study = optuna.load_study(study_name="nonlin", storage=f"sqlite:///{tmp_path / 'study.db'}")
    told = {t.user_attrs["formula"]: t.value for t in study.trials if t.value is not None}
    assert told == {text: len(text) for text in first + second}
