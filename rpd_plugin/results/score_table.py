"""The per-image scores of a result as one long data frame."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
lazy import pandas as pd

from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.image_list import UNLABELED, ImageList
from rpd_plugin.results.schema import AttackRow, DetectionRow, ResultRow

_FIT_COLUMNS = ("dataset", "backbone", "victim", "seed", "detector_label", "train_attacks")
_SCORE_SET_DTYPES = {
    "group": "int64",
    **dict.fromkeys(_FIT_COLUMNS, "category"),
    "seed": "int64",
    "threshold": "float64",
    "is_adversarial": "bool",
    "attack": "category",
    "eps": "float64",
    "path": "category",
    "benign_transform": "category",
}
_IMAGE_DTYPES = {"image_id": "category", "label": "Int64", "class_name": "category"}


def assign_groups(rows: Sequence[ResultRow]) -> list[int | None]:
    """Number the distinct pairs of a fit and its negatives. A row without scores gets None."""
    groups: dict[tuple[Any, ...], int] = {}

    def assign_group(row: ResultRow) -> int | None:
        if not isinstance(row, AttackRow) or not row.negative_score_ids:
            return None
        key = (*_get_fit_columns(row).values(), row.images_id, *row.negative_score_ids)
        return groups.setdefault(key, len(groups))

    return list(map(assign_group, rows))


def build_score_table(
    rows: Sequence[ResultRow], scores: Mapping[str, ScoreSet], images: Mapping[str, ImageList]
) -> pd.DataFrame:
    """Return one row for each score that `rows` refer to. See `Results.to_score_dataframe`."""
    # The rows of one group repeat its negatives.
    records = list({tuple(each.values()): each for each in _describe_score_sets(rows)}.values())
    score_sets = [scores[record["score_id"]] for record in records]
    lengths = np.array(list(map(len, score_sets)), np.int64)
    combined = ScoreSet.concatenate(score_sets)

    descriptions = pd.DataFrame(records, columns=list(_SCORE_SET_DTYPES)).astype(_SCORE_SET_DTYPES)
    image_table, offsets = _build_image_table(images)
    # Without an image list, the offset is past the end of the table, which gives nulls.
    starts = [offsets.get(record["images_id"], len(image_table)) for record in records]
    image_indices = np.repeat(np.array(starts, np.int64), lengths) + combined.sources
    parts = [
        descriptions.take(np.repeat(np.arange(len(records)), lengths)),
        pd.DataFrame({"source": combined.sources}),
        image_table.reindex(image_indices),
        pd.DataFrame({"score": combined.scores}),
    ]
    return pd.concat([part.reset_index(drop=True) for part in parts], axis="columns")


def _get_fit_columns(row: ResultRow) -> dict[str, Any]:
    columns = {name: row[name] for name in _FIT_COLUMNS}
    return columns | {"train_attacks": ", ".join(row.train_attacks)}


def _describe_score_sets(rows: Sequence[ResultRow]) -> Iterator[dict[str, Any]]:
    """Yield the id and the constant columns of each row's negative and positive score sets."""
    for row, group in zip(rows, assign_groups(rows), strict=True):
        if not isinstance(row, AttackRow) or not row.negative_score_ids:
            continue
        common = _get_fit_columns(row) | {
            "group": group,
            "threshold": row.threshold,
            "images_id": row.images_id,
        }
        transforms = isinstance(row, DetectionRow) and row.false_positive_rates
        for name, score_id in zip(transforms or ["clean"], row.negative_score_ids, strict=True):
            yield common | {"score_id": score_id, "is_adversarial": False, "benign_transform": name}
        if row.positive_score_id is not None:
            yield common | {
                "score_id": row.positive_score_id,
                "is_adversarial": True,
                "attack": row.attack_label,
                "eps": row.eps,
                "path": row.get("path"),
            }


def _build_image_table(images: Mapping[str, ImageList]) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return the concatenation of `images`, and the offset of each list in it."""
    records: list[tuple[str, int | None, str | None]] = []
    offsets = {}
    for images_id, image_list in images.items():
        offsets[images_id] = len(records)
        records += [
            (image_id, None, None)
            if label == UNLABELED
            else (image_id, label, image_list.classes[label])
            for image_id, label in zip(image_list.ids, image_list.labels, strict=True)
        ]
    return pd.DataFrame(records, columns=list(_IMAGE_DTYPES)).astype(_IMAGE_DTYPES), offsets
