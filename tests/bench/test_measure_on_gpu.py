"""The script that runs the GPU measurements resumes, and its commands are valid."""

import measure_on_gpu
import pytest
import torch
from measure_on_gpu import RPD, Step, list_steps


def test_second_run_repeats_only_the_failed_step(tmp_path):
    code = "import os, sys; print(os.getenv('INT8_WEIGHT_BITS'), file=open(sys.argv[1], 'a'))"
    steps = [
        Step("failing", ("-c", f"{code}; sys.exit(3)", "failing.txt")),
        Step("passing", ("-c", code, "passing.txt"), weight_bits=7),
    ]
    for _ in range(2):
        assert not measure_on_gpu.run_steps(steps, tmp_path / "output", job_count=2)
    assert (tmp_path / "failing.txt").read_text().split() == ["None", "None"]
    assert (tmp_path / "passing.txt").read_text().split() == ["7"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the commands would run")
def test_commands_fail_only_for_lack_of_a_gpu(rpd, tmp_path):
    commands = [step.arguments[2:] for step in list_steps(tmp_path) if step.arguments[:2] == RPD]
    assert len(commands) == 9
    for command in commands:
        assert "device cuda is not available" in rpd(*command)[2]
