"""Fixtures and helpers for tests of tables, from results with known scores."""

from dataclasses import replace

import numpy as np
import pytest

from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.estimators import estimate_auroc, estimate_tpr_at_5fpr
from rpd_plugin.results.image_list import ImageList
from rpd_plugin.results.io import Results
from rpd_plugin.results.schema import parse_row

UNSAFE_LABEL = r"=SUM(A1) <script>alert(1)</script> a|b $\input{x}$ 50% _c_ & #1 [é](x) ~^"


@pytest.fixture(scope="module")
def template_results(run, tmp_path_factory):
    return run(attacks="mifgsm", detectors="msp", cache_dir=tmp_path_factory.mktemp("cache"))


@pytest.fixture
def make_results(template_results):
    """Return a factory of results. `shifts` maps detector labels to their mean positive score."""

    def make(shifts, seeds=(0,), **stored_fields):
        results = Results(provenance=template_results.provenance)
        sources = np.arange(200)
        for seed in seeds:
            images = ImageList(
                [f"{seed}-{index}" for index in sources],
                [index % 3 - 1 for index in range(200)],
                ["cat", "dog"],
            )
            clean, adversarial = np.random.default_rng(seed).normal(size=(2, 200))
            for label, shift in shifts.items():
                negatives = ScoreSet(sources, clean)
                positives = ScoreSet(sources, adversarial + shift)
                row = template_results.rows[0].model_copy(
                    update={
                        "detector_label": label,
                        "detector_digest": label,
                        "seed": seed,
                        "images_id": results.add_images(images),
                        "source_count": 200,
                        "test_count": 200,
                        "negative_count": 200,
                        "positive_count": 200,
                        "negative_score_ids": [results.add_scores(negatives)],
                        "positive_score_id": results.add_scores(positives),
                        "auroc": estimate_auroc(negatives, positives, 200),
                        "tpr_at_5fpr": estimate_tpr_at_5fpr(negatives, positives, 200),
                    }
                )
                results.rows.append(parse_row(row | stored_fields))
        return results

    return make


def remove_fields(results, *names):
    """Return `results` without the stored fields `names`, as an earlier release saved it."""
    rows = [{key: row[key] for key in row if key not in names} for row in results.rows]
    return replace(results, rows=list(map(parse_row, rows)))


def parse_table_rows(text):
    """Return the cells of every header and body row of the Markdown tables in `text`."""
    return [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in text.splitlines()
        if line.startswith("| ")
    ]
