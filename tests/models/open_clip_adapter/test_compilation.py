"""Compiling changes no global state, and a second process reuses the compiled code."""

import json
import subprocess
import sys

import pytest
from support import CPU, WIDE_VIT

from rpd_plugin.models.loading import get_shared_backbone
from rpd_plugin.utils.precision import Precision

SCRIPT = """
import json, logging, os, sys
import torch
from rpd_plugin.models.loading import load_backbone

def get_global_state():
    logger = logging.getLogger("torch.utils.cpp_extension")
    return {
        # torch sets private variables itself whenever it loads a compiled kernel.
        **{key: value for key, value in os.environ.items() if not key.startswith("_TORCH")},
        "donated_buffer": torch._functorch.config.donated_buffer,
        "recompile_limit": torch._dynamo.config.recompile_limit,
        "logger": (logger.level, len(logger.filters)),
    }

backbone = load_backbone(sys.argv[1], "cpu")
initial_state = get_global_state()
images = torch.rand(8, 3, 16, 16, requires_grad=True)
loss = backbone.encode(images, precision=backbone.low_precision).embedding.sum()
loss.backward(retain_graph=True)
first_gradient = images.grad.clone()
loss.backward()
torch.testing.assert_close(images.grad, 2 * first_gradient)
final_state = get_global_state()
changed_keys = sorted({key for key, _ in initial_state.items() ^ final_state.items()})
print(json.dumps({"changed": changed_keys, **torch._dynamo.utils.counters["inductor"]}))
"""


def run_script():
    command = [sys.executable, "-c", SCRIPT, WIDE_VIT]
    process = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_second_process_reuses_compiled_code_and_global_state_is_unchanged():
    if get_shared_backbone(WIDE_VIT, CPU).low_precision == Precision.FLOAT32:
        pytest.skip("this machine supports no low precision")
    first_report = run_script()
    second_report = run_script()
    assert first_report["changed"] == second_report["changed"] == []
    assert second_report["fxgraph_cache_hit"] == 2  # the forward and the backward graph
    assert "fxgraph_cache_miss" not in second_report
