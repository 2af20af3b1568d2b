"""Where a kernel cannot be had, results come from torch's operations, after one warning."""

import ast
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nonlin import internals
from nonlin.kernels.cpu import host

pytestmark = pytest.mark.cpu_only

USE = """
import copy, warnings, torch, torch.nn.functional as F

def use(expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        import nonlin
        x = torch.randn(256, 64, requires_grad=True)
        model = torch.nn.Sequential(
            nonlin.nn.FeedForward(64, 1024), torch.nn.LayerNorm(64), nonlin.nn.Dropout(0.0),
            torch.nn.Linear(64, 4096), torch.nn.GELU(),
        )
        plain, labels = copy.deepcopy(model), torch.arange(256)
        assert "Kernels are off" in nonlin.accelerate(model).tables()[0].title
        pairs = [
            (nonlin.gelu(x), F.gelu(x)),
            (nonlin.silu((x * 1)[1:], inplace=True), F.silu(x[1:])),
            (nonlin.rms_norm(x, 64), F.rms_norm(x, (64,))),
            (nonlin.cross_entropy(model(x), labels), F.cross_entropy(plain(x), labels)),
        ]
        for pair in pairs:
            torch.testing.assert_close(*pair)
            torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in pair])
        assert nonlin.dropout(x).count_nonzero() < 0.6 * x.numel()
        assert "Nonlin" not in pairs[0][0].grad_fn.name()
    ours = [str(each.message) for each in caught if "nonlin" in str(each.message)]
    assert len(ours) == bool(expected) and expected in "".join(ours), ours
"""

# torch's own Python needs some of these, so they are only hidden from nonlin's search.
WITHOUT_EACH = """
import os, pkgutil, sys, traceback
torch.testing.assert_close(torch.ones(1), torch.ones(1))
resolve = pkgutil.resolve_name
for name in sys.argv[1:]:
    if not os.fork():
        pkgutil.resolve_name = lambda path: resolve(path + "_gone" * (path == name))
        try:
            use(name.replace(":", "."))
        except BaseException:
            print(name, traceback.format_exc(), flush=True)
        os._exit(0)
    assert not os.wait()[1], name
"""


def run(script, *arguments, **environment):
    command = [sys.executable, "-c", USE + script, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stdout + done.stderr


def test_this_torch_has_every_name():
    assert internals.KERNELS_ARE_ENABLED
    for path in (internals.CHOOSE_COMPILER, internals.RESET_GRAPHS):
        assert internals.optional(path)


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
def test_the_loss_of_each_private_name():
    run(WITHOUT_EACH, *internals.NAMES, OMP_NUM_THREADS="1")


def test_a_name_that_is_deleted():
    run("del torch._C._dynamo.guards._reinterpret_tensor; use('_reinterpret_tensor')")


def test_a_name_whose_meaning_has_changed():
    run("torch._C._data_address = torch.Tensor.data_ptr; use('_data_address has changed')")


def test_diagnose_monitor_and_swap_need_only_the_callback_after_backward():
    script = """
import pkgutil
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve(path + "_gone" * (path in sys.argv[1:]))
use("_pytree.tree_map_only")
import nonlin
layers = torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
model, x = torch.nn.Sequential(*layers), torch.randn(512, 8)
assert len(nonlin.diagnose(model, [x]).layers) == 1
with nonlin.monitor(model) as monitor:
    model(x).square().mean().backward()
assert len(monitor.report().layers) == 1
nonlin.swap(model, "relu", "gelu", inputs=x)
"""
    run("import sys" + script, *[name for name in internals.NAMES if "queue_callback" not in name])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("import sys; sys.modules['llvmlite.binding'] = None", "llvmlite"),
        ("import llvmlite.binding as b; b.get_process_triple = lambda: 'riscv64'", "AVX2"),
    ],
)
def test_without_a_code_generator(change, cause):
    run(f"{change}; use({cause!r})")


def test_the_switch():
    run("use('')", NONLIN_KERNELS="0")


@pytest.mark.skipif(sys.platform != "linux", reason="It is an option of Linux.")
def test_where_executable_memory_is_forbidden():
    forbid = "import ctypes; assert not ctypes.CDLL(None).prctl(65, 1, 0, 0, 0)\n"  # PR_SET_MDWE
    if subprocess.run([sys.executable, "-c", forbid], capture_output=True).returncode:
        pytest.skip("It needs Linux 6.3.")
    # Some of torch's own operations generate code too.
    run(forbid + "torch.backends.mkldnn.enabled = False; use('executable memory')")


def test_no_other_file_reaches_into_torchs_private_modules():
    source = Path(internals.__file__)
    found = []
    for file in set(source.parent.rglob("*.py")) - {source, *source.parent.glob("bench/*")}:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            ours = [name for name in names if name.startswith(("torch.", "nn.", "F."))]
            found += [name for name in ours if "._" in name.replace(".__", "")]
    assert not found


def test_a_processor_that_torch_finds_fit_has_kernels():
    """Other tests skip without them, which would hide a fault in detecting the processor."""
    is_fit = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert host() is not None or not (is_fit or platform.machine() in ("arm64", "aarch64"))
