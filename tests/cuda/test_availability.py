"""Which tensors go to a GPU's kernels, and what happens where Triton cannot serve."""

import sys
from unittest import mock

import pytest
import torch
import triton
from torch._subclasses import FakeTensorMode

import nonlin
from nonlin.kernels import backends, cuda
from nonlin.ops import guard
from support.gpus import compiled_for

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error")]


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.delenv("NONLIN_TRITON", raising=False)
    with compiled_for("sm_90") as driver:
        yield driver


def serves():
    """Asked afresh, of the stand-in driver."""
    return cuda.serves.__wrapped__(torch.device("cpu"))


def test_a_working_triton_is_tried_once_and_serves(driver):
    assert serves()
    assert len(driver.launches) == 1


def test_the_torch_route_is_silent_where_nothing_is_broken(driver, monkeypatch):
    for cause in (
        mock.patch.dict(sys.modules, triton=None),
        mock.patch.dict("os.environ", NONLIN_TRITON="0"),
        mock.patch.object(torch.cuda, "get_device_capability", lambda _: (7, 5)),
    ):
        with cause:
            assert not serves()
    assert not driver.launches


@pytest.mark.parametrize("cause", ["C compiler", "older than", "TRITON_INTERPRET"])
def test_a_triton_that_cannot_serve_is_named_in_a_warning(cause, driver, monkeypatch):
    if cause == "C compiler":
        driver.launcher_cls = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    elif cause == "older than":
        monkeypatch.setattr(triton, "__version__", "3.5.1+git1234")
    else:
        monkeypatch.setenv(cause, "1")
    with pytest.warns(RuntimeWarning, match=cause):
        assert not serves()


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (["cuda:0", "cuda:0"], True),
        (["cuda:1"], False),
        (["cuda:0", "cuda:1"], False),
        (["cuda:0", "cpu"], False),
        (["cpu", "cuda:0"], False),
    ],
)
def test_all_tensors_must_be_on_one_served_device(devices, expected, monkeypatch):
    class StandIn(mock.Mock):
        dtype = torch.float32

    def keys_of(tensor):
        return mock.Mock(raw_repr=lambda: guard._plain_keys(tensor.device.type.upper())[0])

    tensors = [StandIn(device=torch.device(device)) for device in devices]
    monkeypatch.setattr(guard, "_PLAIN_TYPES", tuple(map(type, tensors)))
    monkeypatch.setattr(guard, "dispatch_keys", keys_of)
    monkeypatch.setattr(cuda, "serves", lambda device: device.index == 0)
    assert guard.uses_kernel(*tensors, 0.5) is expected
    assert backends.backend_for(torch.device("cuda:0")) is cuda


@pytest.mark.parametrize("name", ["swish", "swiglu", "hardtanh"])
def test_the_torch_route_takes_a_number_on_the_cpu_beside_a_gpus_tensor(name):
    with FakeTensorMode():
        x = torch.empty(4, 4, device="cuda")
        assert getattr(nonlin, name)(x, torch.tensor(-0.5)).device == x.device
