"""Loading and validation of the response-profile detector's prompt sets."""

from pathlib import Path
from typing import Any

from rpd_plugin.errors import UsageError
from rpd_plugin.utils.yaml_io import read_yaml

BUNDLED_PROMPT_FILES = {
    "default": "prompts.yaml",
    "reworded": "reworded.yaml",
    "meaningless": "meaningless.yaml",
}
MAX_PROMPT_COUNT = 2000


def read_prompts(
    source: str,
    categories: int | None = None,
    per_category: int | None = None,
    template: str | None = None,
) -> dict[str, list[str]]:
    """Return the prompts of each category, with the template applied.

    Args:
        source: A key of `BUNDLED_PROMPT_FILES`, or a YAML file of `category: [entries]`.
        categories: The number of leading categories to keep. Defaults to all.
        per_category: The number of leading entries to keep in each category. Defaults to all.
        template: A string with one `{}`. Defaults to the file's `template` key, or else "{}".

    Raises:
        UsageError: An argument or the file is invalid.
    """
    is_bundled = source in BUNDLED_PROMPT_FILES
    path = Path(__file__).with_name(BUNDLED_PROMPT_FILES[source]) if is_bundled else Path(source)
    content = {str(key): value for key, value in read_yaml(path).items()}
    file_templates = [content.pop(key) for key in list(content) if key.casefold() == "template"]
    template = template or (file_templates[0] if file_templates else "{}")
    if not isinstance(template, str) or template.count("{}") != 1:
        raise UsageError(
            f'template must contain one {{}}, as in "a photo of {{}}."; got {template!r}.'
        )
    for name, count in (("categories", categories), ("per_category", per_category)):
        if count is not None and (type(count) is not int or count < 1):
            raise UsageError(f"{name} must be a positive integer; got {count!r}.")
    prompts = {
        category: [
            template.replace("{}", entry)
            for entry in _parse_entries(path, category, entries)[:per_category]
        ]
        for category, entries in list(content.items())[:categories]
    }
    prompt_count = sum(map(len, prompts.values()))
    if len(prompts) < 2 or prompt_count > MAX_PROMPT_COUNT:
        raise UsageError(
            f"{path} must have at least 2 categories and at most {MAX_PROMPT_COUNT:,} prompts; "
            f"got {len(prompts)} and {prompt_count:,}."
        )
    return prompts


def _parse_entries(path: Path, category: str, value: Any) -> list[str]:
    """Return the stripped strings of one category's YAML `value`, without null entries."""
    entries = [entry for entry in value if entry is not None] if isinstance(value, list) else []
    if not entries:
        raise UsageError(
            f"{path}: {category} must be a list of prompts, such as [a dog, a cat]; got {value!r}."
        )
    for entry in entries:
        if not isinstance(entry, str):
            raise UsageError(
                f"{path}: the entries of {category} must be strings; got {entry!r}. Quote it."
            )
    return [entry.strip() for entry in entries]
