"""CSV and JSON Lines files that list image files and their classes."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rpd_plugin.datasets.labeling import Sample, normalize_class_name
from rpd_plugin.errors import UsageError
from rpd_plugin.utils.csv_io import MissingColumnError, find_column_indices, read_csv_columns
from rpd_plugin.utils.text_io import read_text

COLUMN_ALIASES = {
    "file": ("file", "filename", "path", "filepath", "image", "imagepath"),
    "class": ("class", "classname", "label", "labels", "category", "target"),
}


def read_manifest(manifest_path: Path, classes: Sequence[str] | None) -> list[Sample]:
    """Return a sample for each distinct file. Paths are relative to the manifest's directory.

    Raises:
        MissingColumnError: The manifest has no column of files or none of classes.
        UsageError: It is empty or malformed, a file is missing or has two classes, or two
            class names differ only by case or punctuation and `classes` is None.
    """
    is_jsonl = manifest_path.suffix.lower() == ".jsonl"
    rows = (
        _read_jsonl(manifest_path) if is_jsonl else read_csv_columns(manifest_path, COLUMN_ALIASES)
    )
    class_by_path: dict[Path, str] = {}
    for line_number, (file_name, class_name) in rows:
        location = f"{manifest_path}, line {line_number}"
        path = find_listed_file(location, manifest_path.parent, file_name)
        first_class_name = class_by_path.setdefault(path, class_name)
        if normalize_class_name(first_class_name) != normalize_class_name(class_name):
            raise UsageError(
                f"{location}: {file_name!r} already has another class, {first_class_name!r}; "
                f"got {class_name!r}."
            )
    if not class_by_path:
        raise UsageError(f"{manifest_path} lists no images.")
    if classes is None:
        _reject_spelling_variants(manifest_path, class_by_path.values())
    return [Sample(path, format_label(name)) for path, name in class_by_path.items()]


def format_label(label: str | float | None) -> str | None:
    """Return a table's label as a `Sample.class_name`. Hugging Face marks a withheld one by -1."""
    return None if label is None or str(label).strip() in ("", "-1") else str(label)


def find_listed_file(location: str, directory: Path, file_name: str) -> Path:
    """Return the existing file, trying Windows separators and both Unicode normal forms."""
    for candidate in (file_name, file_name.replace("\\", "/")):
        for form in ("NFC", "NFD"):
            if (path := directory / unicodedata.normalize(form, candidate)).is_file():
                return path
    raise UsageError(
        f"{location}: there is no file {file_name!r}. "
        "Paths are relative to the manifest's directory."
    )


def _reject_spelling_variants(source: Path, class_names: Iterable[str]) -> None:
    """Raise `UsageError` if two class names differ only by case or punctuation, as typos do."""
    name_by_key: dict[str, str] = {}
    for name in sorted(set(map(normalize_class_name, class_names))):
        key = unicodedata.normalize("NFKC", name).casefold().strip(".,;")
        if (other_name := name_by_key.setdefault(key, name)) != name:
            raise UsageError(
                f"{source} has the classes {other_name!r} and {name!r}. List one or both of them "
                "with --classes."
            )


def _read_jsonl(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number, and the file and class, of each object in a JSON Lines file."""
    error_class: type[UsageError] = MissingColumnError  # until a line has both keys
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {line_number}, is not valid JSON: {error}.") from error
        keys = list(record) if isinstance(record, dict) else []
        fields = [record[keys[index]] for index in find_column_indices(path, keys, COLUMN_ALIASES)]
        if fields:
            error_class = UsageError
        if not fields or not all(isinstance(field, str | int | float) for field in fields):
            raise error_class(
                f'{path}, line {line_number}, must have one "file_name" and one "label"; '
                f"got {line:.100}."
            )
        yield line_number, [str(field) for field in fields]
