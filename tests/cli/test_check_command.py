"""`rpd check`: each conformance check detects its defect."""

import pytest
from support import write_plugin

DETECTOR_TEMPLATE = """
@register("custom")
class Custom(Detector):
    def fit(self, train, val):
        self.scale = 2.0
        {fit_statement}

    def score(self, batch):
        detail = self.scale * batch.images.diff(n=2).square().mean(dim=(1, 2, 3))
        return {score_expression}
"""


@pytest.mark.parametrize(
    ("score_expression", "fit_statement", "expected_failure"),
    [
        ("detail", "", None),
        ("detail[:, None]", "", "returned shape"),
        ("(-detail).log()", "", "NaN"),
        ("-detail", "", "sign flipped"),
        ("detail / detail.sum()", "", "alone"),
        ("detail + batch.images.detach().mul_(2).sum()", "", "changed its input"),
        ("detail.detach()", "", "no gradient"),
        ("(1e4 * detail).round()", "", "gradient is zero"),
        ("detail", "self.handle = object()", "cannot be saved"),
        ("detail * Custom.gains.get(id(self), 3)", "Custom.gains = {id(self): 1}", "after loading"),
    ],
)
def test_check_reports_defect(
    rpd, tiny_options, tmp_path, score_expression, fit_statement, expected_failure
):
    source = DETECTOR_TEMPLATE.format(
        score_expression=score_expression, fit_statement=fit_statement
    )
    status, stdout, _ = rpd(
        "check", "custom", "--plugin", write_plugin(tmp_path, source), *tiny_options
    )
    failures = [line for line in stdout.splitlines() if line.startswith("FAIL")]
    if expected_failure is None:
        assert (status, failures) == (0, [])
    else:
        assert status == 1
        assert expected_failure in failures[0]
