"""One of the two processes of test_monitor.py: STORE_FILE RANK."""

import json
import sys
from datetime import timedelta

import torch
from torch import distributed, nn

import nonlin

if __name__ == "__main__":
    rank = int(sys.argv[2])
    store = distributed.FileStore(sys.argv[1], 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    layer = nn.Linear(4, 4, bias=False)
    nn.init.eye_(layer.weight)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(layer, nn.ReLU()))
    x = -torch.rand(40, 4) - 1
    x[:, rank] *= -1
    with nonlin.monitor(model, every=2) as monitor:
        for _ in range(3):
            model(x).sum().backward()
    nonlin.diagnose(model, [x])
    model(x).sum().backward()
    print(json.dumps(monitor.report().layers[0].to_dict()))
    distributed.destroy_process_group()
