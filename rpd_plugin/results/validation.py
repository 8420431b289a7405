"""Validation of the rows and scores in a result file, which a user may have edited."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from pydantic import ValidationError

from rpd_plugin.errors import UsageError, format_exception
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.image_list import ImageList
from rpd_plugin.results.schema import AdaptiveRow, AttackRow, ResultRow, parse_row
from rpd_plugin.results.stored_model import METRIC_SUFFIXES, Metric

_TOLERANCE = 1e-6  # for rounding errors in a rate
_MAX_MAGNITUDE = 2**63  # of a count or a budget

# The keys and the values of these two are stored field names.
_REQUIRED_WITH = {
    "negatives": ("n_sources",),
    "auc": ("negatives", "positives", "tpr_at_5fpr"),
    "undetected_success": ("evaded",),
    "verdict": ("undetected_success", "passes_to_evade"),
}
_LENGTH_FIELDS = {"negatives": "n_clean", "positives": "n_adversarial"}
_SCORE_ID_FIELDS = ("negatives", "positives", "evaded", "passes_to_evade")
ID_FIELDS = (*_SCORE_ID_FIELDS, "images")


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Convert the errors that malformed JSON values cause to a `UsageError` about `location`."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "value"
        value = "" if first["type"] == "missing" else f"; got {reprlib.repr(first['input'])}"
        raise UsageError(f"{location}: {field}: {first['msg']}{value}") from error
    except KeyError as error:
        raise UsageError(f"{location}: {error} is missing or unknown") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise UsageError(f"{location}: {format_exception(error)}") from error


def parse_score_set(stored: Mapping[str, Any]) -> ScoreSet:
    """Return the score set in `stored`. Raises `ValueError` if its arrays are invalid."""
    sources, scores = np.array(stored["sources"]), np.array(stored["values"], np.float64)
    if sources.ndim != 1 or sources.shape != scores.shape:
        raise ValueError(
            "sources and values must be lists of one length; got shapes "
            f"{sources.shape} and {scores.shape}"
        )
    if len(sources) and (sources.dtype.kind != "i" or sources.min() < 0):
        raise ValueError("sources must be nonnegative integers")
    if not np.isfinite(scores).all():
        raise ValueError("values must be finite numbers")
    return ScoreSet(sources.astype(np.int64), scores)


def parse_stored_row(
    stored: Mapping[str, Any], scores: Mapping[str, ScoreSet], images: Mapping[str, ImageList]
) -> ResultRow:
    """Return the row in `stored`. Raises `ValueError` if it contradicts itself or the mappings."""
    row = parse_row(stored)
    for name, field in type(row).model_fields.items():
        stored_name, value = field.serialization_alias or name, getattr(row, name)
        if isinstance(value, Metric):
            _validate_metric(stored_name, value)
        elif name.endswith(("_count", "_passes", "eps")) and not 0 <= (value or 0) < _MAX_MAGNITUDE:
            raise ValueError(f"{stored_name} must be in [0, 2**63); got {reprlib.repr(value)}")
    for candidate in row.sweep or ():
        if not isinstance(options := candidate.get("options"), dict):
            raise ValueError(f"sweep: options must be a mapping; got {reprlib.repr(options)}")
    if isinstance(row, AttackRow):
        _validate_attack_row(row)
        _validate_score_ids(row, scores)
        _validate_images_id(row, images)
    return row


def _validate_metric(name: str, metric: Metric) -> None:
    """Require a value and both bounds, or none of them. All metrics but latency are rates."""
    max_value = np.inf if name == "ms_per_image" else 1
    if metric != Metric() and not all(
        value is not None and -_TOLERANCE <= value <= max_value + _TOLERANCE for value in metric
    ):
        names = ", ".join(name + suffix for suffix in METRIC_SUFFIXES)
        raise ValueError(f"{names} must all be in [0, {max_value}] or null; got {list(metric)}")


def _validate_attack_row(row: AttackRow) -> None:
    """Require the fields that the tables read together."""
    for field, required_fields in _REQUIRED_WITH.items():
        for required in required_fields:
            if row.get(field) is not None and row.get(required) is None:
                raise ValueError(f"{required} is required in a row that has {field}")
    if row.status == "ok":
        is_adaptive = isinstance(row, AdaptiveRow)
        for required in ["undetected_success"] if is_adaptive else ["auc", "false_alarms"]:
            if row.get(required) is None:
                raise ValueError(f"{required} is required in a row with the status 'ok'")
    if row.table_layout == "precision_comparison" and row.precision is None:
        raise ValueError("path is required in a row of a precision comparison")
    if row.attack == "ensemble" and not row.eps:
        raise ValueError(f"eps must be positive for the ensemble; got {row.eps}")
    eps = (row.attack_settings or {}).get("eps") or 0
    if not isinstance(eps, int | float) or not 0 <= eps < _MAX_MAGNITUDE:
        raise ValueError(
            f"attack_settings.eps must be a number in [0, 2**63); got {reprlib.repr(eps)}"
        )


def _validate_score_ids(row: AttackRow, scores: Mapping[str, ScoreSet]) -> None:
    """Require that each score id exists, and that its scores agree with the counts of `row`."""
    source_count = row.source_count or 0
    if source_count > (image_count := row.train_count + row.validation_count + row.test_count):
        raise ValueError(f"n_sources must be at most {image_count}; got {source_count}")
    for field in _SCORE_ID_FIELDS:
        if (value := row.get(field)) is None:
            continue
        score_ids = [value] if isinstance(value, str) else value
        if unknown_ids := [score_id for score_id in score_ids if score_id not in scores]:
            raise ValueError(f"{field} names {unknown_ids[0]!r}, which is not a key of scores")
        sources = ScoreSet.concatenate([scores[score_id] for score_id in score_ids]).sources
        if sources.max(initial=-1) >= source_count:
            raise ValueError(f"{field} has source {sources.max()}; n_sources is {source_count}")
        if (count_field := _LENGTH_FIELDS.get(field)) and len(sources) != row[count_field]:
            raise ValueError(
                f"{field} has {len(sources)} scores; {count_field} is {row[count_field]}"
            )
    transform_count = len(row.get("false_alarms") or ["clean"])
    if row.negative_score_ids and (id_count := len(row.negative_score_ids)) != transform_count:
        raise ValueError(
            f"negatives must have {transform_count} ids, one per key of false_alarms; "
            f"got {id_count}"
        )


def _validate_images_id(row: AttackRow, images: Mapping[str, ImageList]) -> None:
    """Require that the row's image list exists, and that it has one image for each source."""
    if row.images_id is None:
        return
    if row.images_id not in images:
        raise ValueError(f"images names {row.images_id!r}, which is not a key of images")
    if row.source_count not in (None, image_count := len(images[row.images_id].ids)):
        raise ValueError(f"images has {image_count} ids; n_sources is {row.source_count}")
