"""Two stand-ins for a GPU, both fed with CPU tensors: one runs kernels, and one compiles them."""

import functools
import gc
import re
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from nonlin.activations import kinds
from nonlin.formula import Formula
from nonlin.kernels import cuda, launcher, outputs
from nonlin.kernels.cuda import jit
from nonlin.ops import noise
from nonlin.ops.dispatch_cache import DispatchCache

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
# The interpreter rewrites triton.language for all threads while it runs.
_ONE_AT_A_TIME = threading.Lock()


def forget_plans():
    for formula in list(Formula._interned.values()):
        formula.plans.clear()
        formula.cache.pop("triton", None)
    for each in gc.get_referrers(DispatchCache):
        if type(each) is DispatchCache:
            each._known.clear()


def _seeds_as_on_a_gpu(beside):
    return _draw_gpu_seeds(beside.device)  # noqa: F821 It runs with the globals of `noise`.


class _Generator:
    """A GPU's generator. Its state is the CPU's, which `manual_seed` and checkpoints restore."""

    def philox_state(self, increment):
        return torch.randint(2**62, (3, 1), device="cpu").unbind()


class _Stream:
    def is_capturing(self):
        return False


def generator_and_stream(generator, stream):
    """What dropout finds when it asks for its GPU's generator and current stream."""
    return mock.patch.multiple(
        noise,
        cuda=SimpleNamespace(default_generators={None: generator}),
        accelerator=SimpleNamespace(current_stream=lambda _: stream),
    )


@contextmanager
def _through_triton(*patches):
    backends = [mock.patch.object(m, "backend_for", lambda _: cuda) for m in (launcher, outputs)]
    always_a_kernel = mock.patch.object(kinds, "_FRESH_ELEMENTS", 0)  # As for a GPU's tensors.
    with ExitStack() as stack:
        stack.enter_context(generator_and_stream(_Generator(), _Stream()))
        for patch in (*backends, always_a_kernel, *patches):
            stack.enter_context(patch)
        # By its code, since several modules have imported the function itself.
        stack.callback(setattr, noise.draw_seeds, "__code__", noise.draw_seeds.__code__)
        noise.draw_seeds.__code__ = _seeds_as_on_a_gpu.__code__
        forget_plans()
        stack.callback(forget_plans)
        yield


def interpreted():
    """Every launch goes to Triton's interpreter, corrected to round as hardware does."""
    return _through_triton(mock.patch.object(jit, "launcher", _interpreting_launcher))


def _interpreting_launcher(function, tiles, warps, integers, device):
    def launch(operands):
        names = mock.patch.dict(function.fn.__globals__, range=_range, libdevice=_LIBDEVICE)
        with _ONE_AT_A_TIME, _like_hardware(), names, np.errstate(all="ignore"):
            _Executor(function.fn, function.arg_names, (tiles,))(*operands, *map(_int64, integers))

    return launch


class _Executor(interpreter.GridExecutor):
    """Works on the tensors themselves, where Triton's own would copy their storages."""

    def _init_args_hst(self, args, keywords):
        return args, keywords

    def _restore_args_dev(self, *_):
        pass


def _int64(number):
    return tl.tensor(interpreter.TensorHandle(np.array([number], np.int64), tl.int64), tl.int64)


def _range(*bounds):
    """A loop's counter is a 64-bit value, as it is in a compiled kernel."""
    numbers = [each if type(each) is int else each.handle.data.item() for each in bounds]
    return map(_int64, range(*numbers))


@contextmanager
def _like_hardware():
    builder = interpreter.interpreter_builder
    with (
        mock.patch.object(builder, "create_fma", _fused_multiply_add),
        mock.patch.object(builder, "create_maxnumf", lambda a, b: builder.binary_op(a, b, np.fmax)),
        mock.patch.object(builder, "options", _OPTIONS),
        mock.patch.object(interpreter, "_convert_float", _convert_bfloat16),
        # These two are compiled functions unless TRITON_INTERPRET was set before the import.
        mock.patch.object(tl, "sum", functools.partial(_reduce, np.add)),
        mock.patch.object(tl, "max", functools.partial(_reduce, np.fmax)),
    ):
        yield


def _fused_multiply_add(x, y, z):
    """The product is exact in float64. Rounding the sum to odd keeps a second rounding harmless."""
    product, addend = x.data.astype(np.float64) * y.data, z.data.astype(np.float64)
    total = product + addend
    share = total - product
    lost = (product - (total - share)) + (addend - share)
    moves = (abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    total[moves] = np.nextafter(total[moves], lost[moves] * np.inf)
    return interpreter.TensorHandle(total.astype(np.float32), tl.float32)


def _rough_quotient(a, b):
    """A product with the reciprocal, which is rounded the wrong way. Subnormals count as zero."""
    exact = 1 / _flushed(b.handle.data).astype(np.float64)
    nearest = exact.astype(np.float32)
    beyond = np.where(exact == nearest, nearest, np.copysign(np.inf, exact - nearest))
    inverse = _flushed(np.nextafter(nearest, beyond.astype(np.float32)))
    return _block_of(_flushed(_flushed(a.handle.data) * inverse), tl.float32)


def _flushed(data):
    return data * (abs(data) >= np.finfo(np.float32).smallest_normal)


_LIBDEVICE = SimpleNamespace(fast_dividef=_rough_quotient)


def _convert_bfloat16(data, source, target, rounding):
    if source == tl.bfloat16:
        return data.astype(np.uint32) << 16
    return torch.from_numpy(data.copy()).bfloat16().view(torch.uint16).numpy()


def _reduce(function, block, axis, keep_dims=False):
    data = function.reduce(block.handle.data, axis, block.handle.data.dtype, keepdims=keep_dims)
    return _block_of(data, block.dtype)


def _block_of(data, dtype):
    kind = tl.block_type(dtype, list(data.shape)) if data.shape else dtype
    return tl.tensor(interpreter.TensorHandle(np.atleast_1d(data), dtype), kind)


@dataclass
class Launch:
    """What reached the driver."""

    kernel: triton.compiler.CompiledKernel
    grid: tuple[int, ...]
    device: int | None
    stream: object
    arguments: tuple

    @property
    def assembly(self):
        return self.kernel.asm.get("ptx") or self.kernel.asm["amdgcn"]

    def registers_and_stack(self):
        """For each thread, as ptxas has allotted them. Spilled registers lie on the stack."""
        usage = self._dump("-res-usage")
        return tuple(int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))

    def _dump(self, option):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            tool = triton.knobs.nvidia.cuobjdump.path
            return subprocess.check_output(
                [tool, option, file.name], text=True, stderr=subprocess.PIPE
            )


class _Driver:
    """A GPU's driver as Triton sees it. It notes each launch and runs nothing."""

    def __init__(self, target):
        self.target, self.launches, self.stream, self.device = target, [], "default stream", None
        self.is_capturing, self.modules, self._kernels = False, set(), {}
        self.utils = SimpleNamespace(
            load_binary=self._load_binary,
            unload_module=self.modules.discard,
            get_device_properties=lambda _: {"max_shared_mem": 48 * 1024},
        )

    def _load_binary(self, *_):
        self.modules.add(module := object())
        return module, object(), 0, 0, 1024

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self, self.device  # Triton keeps its kernels by device.

    def get_current_stream(self, device):
        return self.stream

    def loaded(self, module, function, name, files, hash):
        self._kernels[hash] = files

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, *rest):
            kernel = triton.compiler.CompiledKernel(source, self._kernels[metadata.hash], None)
            arguments = rest[5:]  # After the function, two kinds of metadata and two hooks.
            self.launches.append(Launch(kernel, (x, y, z), self.device, stream, arguments))

        return launch

    def selecting(self, index):
        return mock.patch.object(self, "device", index)


@contextmanager
def compiled_for(target):
    """Launches take their real way through Triton, as far as the driver, which is given back."""
    driver = _Driver(TARGETS[target])
    with _through_triton(
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.knobs.runtime, "kernel_load_end_hook", driver.loaded),
        mock.patch.object(torch.cuda, "current_device", lambda: driver.device),
        mock.patch.object(torch.cuda, "device", driver.selecting),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: driver.is_capturing),
        mock.patch.object(jit, "_captured", set()),
        mock.patch.object(torch.version, "hip", "7.0" if target.startswith("gfx") else None),
    ):
        try:
            yield driver
        finally:  # Kernels have to be freed while their driver is active. Triton holds the latest.
            forget_plans()
            jit.load("def nonlin_kernel():\n    pass\n", [])
            gc.collect()
