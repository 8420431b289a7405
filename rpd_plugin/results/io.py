"""The result of a run (rows, provenance and per-image scores), and its JSON file."""

import json
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

lazy import pandas as pd

from rpd_plugin.errors import UsageError
from rpd_plugin.metrics.score_set import ScoreSet
from rpd_plugin.results.image_list import ImageList
from rpd_plugin.results.migrations import migrate_result
from rpd_plugin.results.schema import Provenance, ResultRow
from rpd_plugin.results.score_table import build_score_table
from rpd_plugin.results.validation import locate_errors, parse_score_set, parse_stored_row
from rpd_plugin.utils.atomic_io import sanitize_file_name, write_with_backup
from rpd_plugin.utils.hashing import hash_arrays, hash_values
from rpd_plugin.utils.versioned_json import read_versioned_json
lazy from rpd_plugin.reporting import rendering  # a higher layer, for ranks and display only

FORMAT_VERSION = 2


@dataclass(repr=False)
class Results:
    """The result of one run. A notebook displays it as its tables.

    Attributes:
        rows: One row per measurement. Each is also a mapping: `rows[0]["auc"]`.
        provenance: The configuration, inputs and environment of the run; also a mapping.
        scores: Per-image values, by the ids that the rows hold.
        example: One clean and one adversarial image with their features, if requested.
        images: The ids and labels of the scored images, by the ids that the rows hold.
    """

    rows: list[ResultRow] = field(default_factory=list)
    provenance: Provenance = field(default_factory=Provenance)
    scores: dict[str, ScoreSet] = field(default_factory=dict)
    example: dict[str, Any] | None = None
    images: dict[str, ImageList] = field(default_factory=dict)

    def __repr__(self) -> str:
        name = self.provenance.config.get("name")
        return f"<Results protocol={name!r} rows={len(self.rows)}>"

    # A notebook calls every such method, so `_repr_markdown_` would repeat the bootstrap.
    def _repr_html_(self) -> str:
        return rendering.render_markdown([self])._repr_html_()

    def to_dataframe(self) -> pd.DataFrame:
        """Return the rows, with their stored field names as columns.

        `rank` is the rank that the table prints for the row's detector, and `group` selects the
        row's scores in `to_score_dataframe`. Each is null where there is none.
        """
        return rendering.build_row_table(self)

    def to_score_dataframe(self) -> pd.DataFrame:
        """Return one row for each scored image and each fit of a detector.

        A `group` is one fit with its negatives, which appear once, and the positives of every
        attack that it was tested on. The columns are listed in docs/notebooks.md.
        """
        return build_score_table(self.rows, self.scores, self.images)

    def add_scores(self, score_set: ScoreSet) -> str:
        """Store `score_set` under its content digest, and return that id."""
        score_id = hash_arrays(score_set.sources, score_set.scores)[:12]
        self.scores[score_id] = score_set
        return score_id

    def add_images(self, image_list: ImageList) -> str:
        """Store `image_list` under its content digest, and return that id."""
        images_id = hash_values(image_list.ids, image_list.labels, image_list.classes)[:12]
        self.images[images_id] = image_list
        return images_id

    def summary(self) -> dict[str, Any]:
        """Return the format version, provenance and rows as plain dicts, without the scores."""
        return make_json_document([row.to_dict() for row in self.rows], self.provenance.to_dict())

    def save(self, file: str | Path) -> Path:
        """Write the result as JSON and return the path.

        Args:
            file: The destination. An existing file is kept as `STEM.old-N.json`, and an existing
                directory gets a new file.

        Raises:
            UsageError: If the directory is full or not writable.
        """
        path = Path(file)
        if path.is_dir():
            path /= make_result_file_name(self.provenance.config.get("name", "result"))
        # One line per row and per score set, so that the file diffs well.
        rows = ",\n".join(_encode_json(row.to_dict()) for row in self.rows)
        scores = ",\n".join(
            f'"{score_id}": {_encode_score_set(score_set)}'
            for score_id, score_set in self.scores.items()
        )
        images = {images_id: vars(image_list) for images_id, image_list in self.images.items()}
        text = (
            f'{{"format_version": {FORMAT_VERSION},\n'
            f'"provenance": {_encode_json(self.provenance.to_dict())},\n'
            f'"rows": [\n{rows}\n],\n"scores": {{\n{scores}\n}},\n'
            f'"images": {_encode_json(images)},\n'
            f'"example": {_encode_json(self.example)}}}\n'
        )
        return write_with_backup(path, text.encode())


def make_result_file_name(protocol_name: str) -> str:
    """Return a timestamped file name, with a random suffix that separates concurrent runs."""
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    return f"{sanitize_file_name(protocol_name)}-{timestamp}-{uuid.uuid4().hex[:6]}.json"


def make_json_document(rows: list[Any], provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return the object that `--format json` prints."""
    return {"format_version": FORMAT_VERSION, "provenance": provenance, "rows": rows}


def load_results(file: str | Path) -> Results:
    """Load a result file of any released format version.

    Raises:
        UsageError: If `file` is not a complete result, or a later release wrote it.
    """
    content = read_versioned_json(Path(file), "result", FORMAT_VERSION)
    try:
        return _parse_result(content)
    except UsageError as error:
        raise UsageError(
            f"{file} is not a complete result ({error}). Pass the file that `run` saved, "
            "unedited: its printed output omits the scores."
        ) from error


def _parse_result(content: dict[str, Any]) -> Results:
    """Return the result in the parsed JSON `content`, or raise `UsageError` naming the defect."""
    results = Results()
    with locate_errors("top level"):
        content = migrate_result(content)
        stored_scores, stored_rows = dict(content["scores"]), list(content["rows"])
        stored_images = dict(content.get("images", {}))
        if not stored_rows:
            raise ValueError("rows is empty")
        results.example = content["example"]
    with locate_errors("provenance"):
        results.provenance = Provenance.from_dict(content["provenance"])
        _encode_json(content["provenance"]).encode()  # rejects NaN, infinity and lone surrogates
    for score_id, stored in stored_scores.items():
        with locate_errors(f"scores[{score_id!r}]"):
            results.scores[score_id] = parse_score_set(stored)
    for images_id, stored in stored_images.items():
        with locate_errors(f"images[{images_id!r}]"):
            results.images[images_id] = ImageList(**stored)
    for index, stored in enumerate(stored_rows):
        with locate_errors(f"rows[{index}]"):
            results.rows.append(parse_stored_row(stored, results.scores, results.images))
            _encode_json(stored).encode()
    return results


def _encode_score_set(score_set: ScoreSet) -> str:
    return _encode_json(
        {"sources": score_set.sources.tolist(), "values": score_set.scores.tolist()}
    )


def _encode_json(value: Any) -> str:
    return json.dumps(
        value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=str
    )
