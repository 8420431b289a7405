"""Reading the CSV files that users write."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from rpd_plugin.errors import UsageError
from rpd_plugin.utils.text_io import read_text

_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 50


class MissingColumnError(UsageError):
    """No header has all the required columns."""


def read_csv_columns(
    path: Path, column_aliases: Mapping[str, Sequence[str]]
) -> list[tuple[int, list[str]]]:
    """Return the line number and the selected fields of each row below the header.

    The header may follow a preamble. The delimiter is the first with which a header is recognized.

    Args:
        path: A UTF-8 file.
        column_aliases: The columns to select, in order, each with its accepted headings in
            lowercase alphanumeric form.

    Raises:
        MissingColumnError: There is no header.
        UsageError: A row has surplus fields or an empty selected field.
    """
    text = read_text(path)
    try:
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = ([field.strip() for field in row] for row in reader)
            for header in rows:
                if indices := find_column_indices(path, header, column_aliases):
                    body = [(reader.line_num, row) for row in rows if any(row) and row != header]
                    return [
                        (line_number, _select_fields(path, line_number, row, header, indices))
                        for line_number, row in body
                    ]
                if reader.line_num > _MAX_PREAMBLE_LINES:
                    break
    except csv.Error as error:
        raise UsageError(f"{path} is not a readable CSV file: {error}.") from error
    raise MissingColumnError(
        f"{path} has no header row. Its first line should be: {','.join(column_aliases)}"
    )


def find_column_indices(
    path: Path, header: Sequence[str], column_aliases: Mapping[str, Sequence[str]]
) -> list[int]:
    """Return the index in `header` of each column, or an empty list if one is missing."""
    headings = ["".join(filter(str.isalnum, field.casefold())) for field in header]
    matches = [
        next((alias for alias in aliases if alias in headings), "")
        for aliases in column_aliases.values()
    ]
    if "" in matches:
        return []
    for heading in matches:
        if headings.count(heading) > 1:
            raise UsageError(f"{path} has two columns named {heading!r}. Remove one.")
    return [headings.index(heading) for heading in matches]


def _select_fields(
    path: Path, line_number: int, row: list[str], header: list[str], indices: list[int]
) -> list[str]:
    """Return the fields of `row` at `indices`, or raise `UsageError` if the row is malformed."""
    if any(row[len(header) :]):
        raise UsageError(
            f"{path}, line {line_number}, has more fields than the header's {len(header)}. "
            "Quote a value that contains the delimiter."
        )
    fields = [row[index] if index < len(row) else "" for index in indices]
    if "" in fields:
        raise UsageError(f"{path}, line {line_number}, has no {header[indices[fields.index('')]]}.")
    return fields
