"""One of the two processes of test_distributed.py: RANK STORE_FILE."""

import copy
import sys
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import nonlin
from nonlin.measure.memory import allocated
from nonlin.models import thresholds
from nonlin.ops import uses_kernel
from support.models import kernel_nodes, rows, stack
from support.sparse import quieted, sparse_up_to


def ddp(model, mesh):
    return DistributedDataParallel(model)


def fsdp(model, mesh):
    for layer in model:
        fully_shard(layer, mesh=mesh)
        # Without prefetching, a layer's weights are gone while the next layer runs backward.
        layer.set_modules_to_backward_prefetch([layer])
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    for layer, local in zip(model[:2], (True, False), strict=True):
        plan = {name: ColwiseParallel(use_local_output=local) for name in ("gate", "up")}
        parallelize_module(layer.block, mesh, plan | {"down": RowwiseParallel()})
    parallelize_module(model[2].norm, mesh, SequenceParallel(use_local_output=True))
    return model


def whole(tensor):
    if isinstance(tensor, DTensor):
        return tensor.redistribute(placements=[Replicate()]).to_local()
    return tensor


def train(model, x):
    """The outputs and gradients of two steps, and whether a kernel ran."""
    found = []
    for _ in range(2):
        model.zero_grad()
        output = model(x)
        fused = bool(kernel_nodes(output))
        output.sin().sum().backward()
        found += [output.detach(), *[whole(parameter.grad) for parameter in model.parameters()]]
    return found, fused


def check(spread, mesh, rank):
    torch.manual_seed(0)
    base = stack()
    torch.manual_seed(0 if spread is tensor_parallel else rank)
    x = rows()
    expected, _ = train(spread(copy.deepcopy(base), mesh), x)
    for accelerate_first in (True, False):
        model = copy.deepcopy(base)
        if accelerate_first:
            nonlin.accelerate(model)
        model = spread(model, mesh)
        if not accelerate_first:
            nonlin.accelerate(model)
        for should_fuse in (True, False):
            found, fused = train(model, x)
            assert fused == should_fuse
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
            nonlin.restore(model)
        assert spread is not fsdp or isinstance(model[0], FSDPModule)


def check_language_model(mesh):
    """The loss is fused, and the logits are not computed, yet right after the optimiser's step."""
    from transformers import LlamaConfig, LlamaForCausalLM

    def sharded(model):
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def head_apart(model):
        fully_shard(model.lm_head, mesh=mesh)
        return sharded(model)

    def searching(model):
        return DistributedDataParallel(model, find_unused_parameters=True)

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 4096}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    torch.manual_seed(mesh.get_rank())
    ids = torch.randint(4096, (4, 128))
    for spread in (DistributedDataParallel, searching, sharded, head_apart):
        found, peaks = [], []
        for prepare in (nonlin.accelerate, nonlin.restore):
            torch.manual_seed(0)
            prepare(model := LlamaForCausalLM(config))
            model, outputs = spread(model), []
            optimiser = torch.optim.SGD(model.parameters(), lr=1.0)

            def step(model=model, outputs=outputs):
                outputs.append(model(input_ids=ids, labels=ids, use_cache=False))
                outputs[-1].loss.backward()

            for _ in range(3):
                optimiser.zero_grad()
                peaks.append(allocated(step).peak)
                optimiser.step()
            found.append([(each.loss, each.logits) for each in outputs])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
        assert spread is head_apart or peaks[2] < peaks[-1] / 4, (spread, peaks)


def check_sparse_block(rank):
    """One process is sparse and the other dense, as happens when their batches differ."""
    for gated in (False, True):
        torch.manual_seed(0)
        block = nonlin.nn.FeedForward(24, 100, "relu2", gated=gated)
        quieted(block.gate or block.up)
        torch.manual_seed(rank)
        x = torch.randn(40, 24)
        with sparse_up_to(0.0):
            expected, _ = train(DistributedDataParallel(copy.deepcopy(block)), x)
        with sparse_up_to(0.5 * rank) as calls:
            found, _ = train(DistributedDataParallel(block), x)
        assert bool(calls) == (rank == 1 and uses_kernel(x))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def main(rank, store):
    for name in ("TRAINING", "DEFERRED", "DEFERRED_IN_INFERENCE"):
        setattr(thresholds, name, 128)
    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank
    )
    mesh = init_device_mesh("cpu", (2,))
    check_sparse_block(rank)
    check_language_model(mesh)
    for spread in (ddp, fsdp, tensor_parallel):
        check(spread, mesh, rank)
        print(spread.__name__, flush=True)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
