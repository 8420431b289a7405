"""The first conformance check covers every input, so that no later one passes vacuously."""

import pytest
from support import PerturbedSplit, write_plugin

from rpd_plugin import registry
from rpd_plugin.detectors.conformance import run_conformance_checks
from rpd_plugin.detectors.spec import DetectorSpec

DETECTOR_TEMPLATE = """@register("custom")
class Custom(Detector):
    def score(self, batch):
        detail = batch.images.diff(n=2).square().mean(dim=(1, 2, 3))
        {statement}
        return detail
"""


@pytest.fixture
def list_problems(models, tmp_path):
    def list_problems(statement):
        registry.load_plugin(write_plugin(tmp_path, DETECTOR_TEMPLATE.format(statement=statement)))
        spec, split = DetectorSpec.from_options("custom", {}), PerturbedSplit(models, 0)
        return [each.problem for each in run_conformance_checks(spec, models, *[split] * 3, 0)]

    return list_problems


@pytest.mark.parametrize("condition", ["len(batch) > 1", "len(batch) <= 3", "detail.max() < 0.01"])
def test_crash_on_any_input_fails_the_first_check(list_problems, condition):
    (problem,) = list_problems(f"assert {condition}")
    assert problem.endswith("AssertionError (at mine.py:7 in score)")


def test_constant_score_fails_the_first_check(list_problems):
    (problem,) = list_problems("detail = 0 * detail + 2")
    assert "every image scores 2" in problem


def test_batch_dependence_is_found_if_clean_images_score_zero(list_problems):
    problems = list_problems("detail = (detail - 0.01).relu() * len(batch)")
    assert problems[0] is None and "alone" in problems[1]


def test_numpy_score_fails_only_the_gradient_check(list_problems):
    problems = list_problems("detail = detail.numpy()")
    assert [bool(problem) for problem in problems] == [False, False, True, False, False]
    assert "mine.py:7 in score" in problems[2]
