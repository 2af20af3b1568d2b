import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

WORKER = Path(__file__).with_name("distributed_worker.py")


def test_ddp_fsdp2_and_tensor_parallelism_in_two_processes(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(WORKER.parents[1]),
    }
    commands = [[sys.executable, WORKER, str(rank), tmp_path / "store"] for rank in range(2)]
    workers = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        for worker in workers:
            passed = worker.communicate(timeout=180)[0].split()
            assert (passed[-3:], worker.returncode) == (["ddp", "fsdp", "tensor_parallel"], 0)
    finally:
        for worker in workers:
            worker.kill()
