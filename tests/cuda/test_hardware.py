"""What only a GPU can show. `make gpu` runs these."""

import gc

import pytest
import torch
import torch.nn.functional as F

import nonlin
from support.comparing import derivatives

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")


def step(x, weight):
    """Every kind of kernel, forward and backward."""

    def forward(x, weight):
        hidden = nonlin.swish(nonlin.rms_norm(x, weight.shape, weight), weight)
        return nonlin.softmax(nonlin.dropout(nonlin.swiglu(hidden, x), 0.5))

    return derivatives(forward, (x, weight), twice=False)


@pytest.fixture
def inputs():
    return torch.randn(64, 256, device="cuda"), torch.randn(256, device="cuda")


def test_nothing_waits_for_the_device(inputs):
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "Nonlin" in results[0].grad_fn.name()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_loss_does_not_wait_for_the_device(dtype):
    x, weight = (
        torch.randn(n, 64, device="cuda", dtype=dtype).requires_grad_() for n in (3000, 999)
    )
    labels = torch.randint(999, (3000,), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = nonlin.linear_cross_entropy(x, weight, labels, label_smoothing=0.1)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(
        loss, F.cross_entropy(F.linear(x, weight).float(), labels, label_smoothing=0.1).to(dtype)
    )


def test_a_graph_replays_with_a_fresh_mask(inputs):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(*inputs)
    with torch.cuda.graph(graph):
        captured = step(*inputs)
    replays = []
    for _ in range(2):
        graph.replay()
        replays.append([each.clone() for each in captured])
    for first, second in zip(*replays, strict=True):
        assert first.isfinite().all()
        assert not torch.equal(first, second)


@pytest.mark.skipif(not hasattr(torch.Generator, "philox_state"), reason="This torch is too old.")
def test_dropout_is_one_launch_and_follows_the_seed(inputs):
    torch.manual_seed(1)
    first = nonlin.dropout(inputs[0])
    assert not torch.equal(nonlin.dropout(inputs[0]), first)
    torch.manual_seed(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        again = nonlin.dropout(inputs[0])
        torch.cuda.synchronize()
    assert sum(each.device_type.name == "CUDA" for each in profile.events()) == 1
    assert torch.equal(again, first)


def test_a_graph_outlives_its_formula():
    function, graph = nonlin.activation(lambda x: x * 1.25), torch.cuda.CUDAGraph()
    x = torch.ones(64, device="cuda")
    function(x)
    with torch.cuda.graph(graph):
        captured = function(x)
    del function
    nonlin.activation(lambda x: x * 1.75)(x)  # Triton holds on to the latest function.
    gc.collect()
    graph.replay()
    assert torch.equal(captured, x * 1.25)


def test_a_launch_queues_behind_the_work_of_its_stream():
    x, side = torch.zeros(4096, device="cuda"), torch.cuda.Stream()
    nonlin.silu(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        found = nonlin.silu(x.fill_(2))
    side.synchronize()
    torch.testing.assert_close(found, F.silu(x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="There is one GPU.")
def test_a_tensor_on_another_device():
    x = torch.randn(5000, device="cuda:1")
    torch.testing.assert_close(nonlin.silu(x), F.silu(x))
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="device"):
        nonlin.swiglu(x, x.to("cuda:0"))


def test_a_number_on_the_cpu_gets_its_gradient(inputs):
    operands = inputs[0], torch.tensor(0.5, device="cpu")
    found = derivatives(nonlin.swish, operands, twice=False)
    expected = derivatives(lambda x, b: x * torch.sigmoid(b * x), operands, twice=False)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
