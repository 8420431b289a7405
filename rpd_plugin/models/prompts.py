"""The text prompts of a zero-shot classifier's classes."""

from collections.abc import Mapping, Sequence

from rpd_plugin.datasets.class_names import validate_class_names
from rpd_plugin.errors import UsageError

DEFAULT_TEMPLATE = "a photo of a {}."
_MAX_PROMPT_COUNT = 1_000_000

type Classes = Sequence[str] | Mapping[str, Sequence[str] | str]  # names, or each name's prompts
type ClassPrompts = dict[str, list[str]]


def make_class_prompts(
    classes: Classes, templates: Sequence[str] | str | None = None
) -> ClassPrompts:
    """Return the prompts of each class, in the order of `classes`.

    Args:
        classes: The class names, or a mapping from each name to its whole prompts.
        templates: Texts in which `{}` stands for the name. The default is `DEFAULT_TEMPLATE`.

    Raises:
        UsageError: If a template or a prompt is malformed, or both are given.
    """
    if isinstance(classes, Mapping):
        if templates:
            raise UsageError("classes already gives whole prompts, so templates must not be set.")
        names = validate_class_names(list(classes))
        return {
            name: _validate_texts(f"the prompts of {name!r}", texts)
            for name, texts in zip(names, classes.values(), strict=True)
        }
    templates = _validate_texts("templates", DEFAULT_TEMPLATE if templates is None else templates)
    for template in templates:
        if template.count("{}") != 1:
            raise UsageError(
                f"a template must contain {{}} once, as in {DEFAULT_TEMPLATE!r}; got {template!r}."
            )
    names = validate_class_names(classes)
    if (count := len(names) * len(templates)) > _MAX_PROMPT_COUNT:
        raise UsageError(f"there must be at most {_MAX_PROMPT_COUNT:,} prompts; got {count:,}.")
    return {name: [template.replace("{}", name) for template in templates] for name in names}


def _validate_texts(description: str, texts: object) -> list[str]:
    """Return one string or a non-empty sequence of strings as a list, or raise `UsageError`."""
    items = [texts] if isinstance(texts, str) else texts
    if not (
        isinstance(items, Sequence)
        and items
        and all(isinstance(item, str) and item.strip() for item in items)
    ):
        raise UsageError(
            f"{description} must be one or more non-blank strings; got {texts!r:.100}."
        )
    return list(items)
