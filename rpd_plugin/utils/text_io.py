"""Reading of user-supplied text files."""

from pathlib import Path

from rpd_plugin.errors import UsageError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the content of a UTF-8 file, without its byte order mark.

    Raises:
        UsageError: The file is unreadable, larger than `max_bytes`, or not UTF-8 text.
    """
    try:
        if path.stat().st_size > max_bytes:
            raise UsageError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def read_lines(path: Path) -> list[str]:
    """Return the nonblank lines of a UTF-8 file, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]
