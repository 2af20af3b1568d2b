"""Threads, forks and fresh processes."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import nonlin
from support.catalogue import gradient

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def run_python(program, **environment):
    """Run in a new process, where a hang or a crash fails one test rather than all."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_thread_count_changes_no_bit(dtype, set_threads):
    x = torch.linspace(-15, 15, 300_007).to(dtype)
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(torch.stack([nonlin.gelu(x), gradient(nonlin.gelu, x)]))
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_kernel_leaves_subnormal_numbers_on_in_every_thread(set_threads):
    set_threads(2)
    nonlin.gelu(torch.ones(2**20))
    subnormals = torch.ones(2**20, dtype=torch.int32).view(torch.float32)
    assert ((subnormals * 2).view(torch.int32) == 2).all()


def test_threads_compile_and_run_at_once():
    x = torch.linspace(-3, 3, 5000)

    def work(index):
        scale = 1.25 + index // 2  # Two threads race for each formula.
        activation = nonlin.get(f"x * tanh({scale} * x)")
        found = activation(x), gradient(activation, x)
        tanh = torch.tanh(scale * x)
        torch.testing.assert_close(found, (x * tanh, tanh + scale * x * (1 - tanh**2)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


class Activated(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return nonlin.mish(torch.full((2**18,), float(index)))


def test_data_loader_workers(set_threads):
    set_threads(2)
    nonlin.mish(torch.ones(2**18))
    loader = torch.utils.data.DataLoader(
        Activated(), batch_size=2, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    (batch,) = loader
    torch.testing.assert_close(batch, F.mish(torch.tensor([[0.0], [1.0]])).expand(2, 2**18))


def test_a_raw_fork_after_parallel_work_and_during_compilation():
    statuses = run_python("""
        import itertools, os, signal, threading, time
        import torch, nonlin

        torch.set_num_threads(2)
        nonlin.gelu(torch.ones(2**20))
        stop = threading.Event()

        def keep_compiling():
            for scale in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(2)):
                nonlin.get(f"x * sigmoid({scale} * x)")(torch.ones(8))

        thread = threading.Thread(target=keep_compiling)
        thread.start()
        for _ in range(4):
            time.sleep(0.03)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                x = torch.ones(32_000)  # Just too few for torch itself to go parallel.
                right = abs(nonlin.gelu(x)[-1] - 0.841345) + abs(nonlin.mish(x)[-1] - 0.865098)
                os._exit(0 if right < 1e-5 else 1)
            print(os.waitpid(child, 0)[1], flush=True)
        stop.set()
        thread.join()
    """)
    assert statuses == ["0"] * 4


def test_eight_processes_start_at_once_and_write_nothing_at_home(tmp_path):
    tmp_path.chmod(0o555)
    # Forked once torch is loaded and before nonlin is, which saves seven slow imports of torch.
    outputs = run_python(
        """
        import os, torch

        for _ in range(8):
            if os.fork() == 0:
                import nonlin
                os.write(1, b"%.4f " % nonlin.gelu(torch.ones(8))[0].item())
                os._exit(0)
        for _ in range(8):
            os.wait()
        """,
        HOME=str(tmp_path),
        XDG_CACHE_HOME=str(tmp_path / ".cache"),
    )
    assert outputs == ["0.8413"] * 8
    assert not list(tmp_path.iterdir())
