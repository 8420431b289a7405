"""Class names for ImageNet's WordNet synset ids."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

lazy from open_clip import IMAGENET_CLASSNAMES
lazy from timm.data import ImageNetInfo

from rpd_plugin.errors import UsageError

_IMAGENET_CLASS_COUNT = 1000


def parse_synset_id(name: str) -> str | None:
    """Return the synset id with which `name` starts, such as "n01440764", or None."""
    match = re.match(r"n\d{8}(?!\d)", name)
    return match and match[0]


def resolve_synset_names(names: Sequence[str]) -> list[str]:
    """Return `names` with each synset id replaced by a name. Homonyms retain their ids."""
    resolved_names = [list_synset_names(name)[0] for name in names]
    counts = Counter(resolved_names)
    return [
        f"{resolved} ({synset_id})"
        if counts[resolved] > 1 and (synset_id := parse_synset_id(name))
        else resolved
        for name, resolved in zip(names, resolved_names, strict=True)
    ]


def list_synset_names(name: str) -> list[str]:
    """Return the names of the synset with whose id `name` starts, best first, or else `[name]`.

    Raises:
        UsageError: The synset is not in ImageNet-21k.
    """
    if (synset_id := parse_synset_id(name)) is None:
        return [name]
    try:
        description = _load_imagenet_info().label_name_to_description(synset_id)
    except KeyError:
        raise UsageError(f"{synset_id} is not an ImageNet synset. Use the class's name.") from None
    names = [*description.split(", "), description, name]
    if (index := get_imagenet_index(synset_id)) is None:
        return names
    return [get_imagenet_class_names()[index], IMAGENET_CLASSNAMES[index], *names]


def get_imagenet_index(name: str) -> int | None:
    """Return the ImageNet-1k label of the synset with whose id `name` starts, or None."""
    synset_id, synset_ids = parse_synset_id(name), _load_imagenet_info().label_names()
    return synset_ids.index(synset_id) if synset_id in synset_ids else None


@cache
def get_imagenet_class_names() -> tuple[str, ...]:
    """Return open_clip's 1,000 names, with its two repetitions disambiguated."""
    return tuple(disambiguate_imagenet_names(IMAGENET_CLASSNAMES))


def is_imagenet_class_list(names: Sequence[str]) -> bool:
    """Return whether `names` are ImageNet-1k's classes in label order, in any common wording."""
    if len(names) != _IMAGENET_CLASS_COUNT:
        return False
    get_description = _load_imagenet_info().index_to_description
    match_count = sum(
        name.casefold().replace("_", " ")
        in f"{IMAGENET_CLASSNAMES[index]}, {get_description(index)}".casefold()
        for index, name in enumerate(names)
    )
    return match_count > _IMAGENET_CLASS_COUNT / 2


def disambiguate_imagenet_names(names: Sequence[str]) -> list[str]:
    """Return ImageNet-1k's `names` with each repetition replaced by another name of its class."""
    unique_names = list(names)
    for index, name in enumerate(names):
        if name in names[:index]:
            synonyms = _load_imagenet_info().index_to_description(index), IMAGENET_CLASSNAMES[index]
            unique_names[index] = next((other for other in synonyms if other not in names), name)
    return unique_names


@cache
def _load_imagenet_info() -> ImageNetInfo:
    return ImageNetInfo()
