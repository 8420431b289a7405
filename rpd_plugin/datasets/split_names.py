"""Recognition of a split's name in the name of a directory or a file."""

import re
from pathlib import PurePath

_SPLIT_BY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" if `name` is exactly a name of that split."""
    return _SPLIT_BY_NAME.get(name.casefold())


def find_split_name(path: str | PurePath) -> str | None:
    """Return the split of the first word in `path` that names one, as in "train-0001.parquet"."""
    return next(filter(None, map(parse_split_name, re.findall(r"[A-Za-z]+", str(path)))), None)
