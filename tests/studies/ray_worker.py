"""Compares on a Ray cluster of this machine's own, which reaches nothing but loopback."""

import json
import os
import sys
from unittest.mock import patch

# Read at import. Without the first, Ray asks for the route to a public address to learn its own.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import joblib
import ray
from ray._private.node import Node
from ray.util.joblib import register_ray

import nonlin
from nonlin.studies.table_task import TableTask
from support.studies import QUICK, blobs, scores

# Even with the dashboard and statistics off, this server starts and asks for cloud metadata.
with patch.object(Node, "start_api_server"), patch.object(Node, "start_monitor"):
    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # A TPU's type would be looked up too.
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
    )
try:
    register_ray()
    TableTask.train = None  # So only the cluster's processes can train.
    with joblib.parallel_config(backend="ray", n_jobs=2):
        report = nonlin.compare(*blobs(), activations=["relu", "x * tanh(x)", "swiglu"], **QUICK)
    nodes = [node["NodeManagerAddress"] for node in ray.nodes()]
    print(json.dumps({"report": scores(report), "nodes": nodes}))
finally:
    ray.shutdown()
