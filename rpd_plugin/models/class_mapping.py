"""Mapping a dataset's class names to a classifier's outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence

from open_clip import IMAGENET_CLASSNAMES
from timm.data import ImageNetInfo
from torch import nn

from rpd_plugin.errors import UsageError, make_unknown_name_error

_PRIMARY_NAME_COUNT = 2
_CIFAR_CLASSES = {  # a slash separates the names of one class
    "cifar10": "airplane/plane automobile/car bird cat deer dog frog horse ship truck",
    "cifar100": """
        apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
        butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch
        crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
        keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
        mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain
        plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk
        skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone
        television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
    """,
}


def map_zoo_classes(classes: Sequence[str], dataset: str) -> list[list[int]] | None:
    """Return the output indices of each class in a model of RobustBench's `dataset`.

    A CIFAR class can be given by its name or its index. None stands for all outputs, in order.
    """
    if dataset == "imagenet":
        return map_imagenet_classes(classes)
    output_names = [
        [*names.split("/"), str(index)]
        for index, names in enumerate(_CIFAR_CLASSES[dataset].split())
    ]
    columns = map_classes_to_outputs(classes, output_names)
    return None if columns == [[index] for index in range(len(output_names))] else columns


def map_declared_classes(classes: Sequence[str], module: nn.Module) -> list[int] | None:
    """Return the output index of each class, by the names that a user's `module` declares.

    The names are read from `classes`, `class_to_idx` or `config.id2label`. The result is None
    if the outputs are to be taken in order: no name is declared, or none contradicts that order.

    Raises:
        UsageError: If the names lack one of `classes` and have another at a different index.
    """
    declared_names = _get_declared_names(module)
    keys, declared_keys = _normalize_names(classes), _normalize_names(declared_names)
    if keys != declared_keys and set(keys) <= set(declared_keys):
        return [declared_keys.index(key) for key in keys]
    for index, key in enumerate(keys):
        if key in declared_keys and declared_keys[index : index + 1] != [key]:
            raise UsageError(
                f"the victim must have class {classes[index]!r} at output {index}; got output "
                f"{declared_keys.index(key)}. Give the dataset and the victim the same class names."
            )
    return None


def map_imagenet_classes(classes: Sequence[str]) -> list[list[int]]:
    """Return the ImageNet output indices of each class.

    A class can be given by open_clip's name, by one of WordNet's names, or by its synset id.
    """
    imagenet = ImageNetInfo()
    output_names = []
    for index, name in enumerate(IMAGENET_CLASSNAMES):
        description = imagenet.index_to_description(index)
        synset_id = imagenet.index_to_label_name(index)
        output_names.append([name, *description.split(", "), description, synset_id])
    return map_classes_to_outputs(classes, output_names)


def map_classes_to_outputs(
    classes: Sequence[str], output_names: Sequence[Sequence[str]]
) -> list[list[int]]:
    """Return the sorted output indices of each class.

    An ambiguous name, such as "crane", maps to all outputs with that name, except those that
    another class names unambiguously.

    Args:
        classes: The dataset's class names. An underscore matches a space. Case is ignored,
            except between classes that differ only in it.
        output_names: The names of each output. The first two are its primary names, which take
            precedence over the synonyms of other outputs.

    Raises:
        UsageError: If a class matches no output, or two classes match the same output.
    """
    indices_by_name = _index_output_names(output_names)
    name_counts = Counter(map(_normalize_name, classes))
    matches = []
    for name in classes:
        if (key := _normalize_name(name)) not in indices_by_name:
            raise make_unknown_name_error("victim class", name, indices_by_name)
        match = indices_by_name[key]
        if name_counts[key] > 1:
            match = {index for index in match if name in output_names[index]} or match
        matches.append(match)
    unambiguous_indices = {index for match in matches if len(match) == 1 for index in match}
    columns = [
        sorted(match if len(match) == 1 else match - unambiguous_indices) for match in matches
    ]
    class_by_index: dict[int, str] = {}
    for name, indices, match in zip(classes, columns, matches, strict=True):
        for index in indices or match:
            if (other_name := class_by_index.setdefault(index, name)) != name:
                raise UsageError(
                    f"classes {other_name!r} and {name!r} map to the same victim output "
                    f"({index}). Remove one of them."
                )
    return columns


def pad_columns(columns: list[list[int]] | None) -> list[list[int]] | None:
    """Repeat the output indices of each class up to a common length, which keeps their maximum."""
    width = max(map(len, columns or [[]]))
    return columns and [(indices * width)[:width] for indices in columns]


def _index_output_names(output_names: Sequence[Sequence[str]]) -> dict[str, set[int]]:
    """Return the output indices of each normalized name. Primary names hide synonyms."""
    primary_names: dict[str, set[int]] = {}
    synonyms: dict[str, set[int]] = {}
    for output_index, names in enumerate(output_names):
        for name_index, name in enumerate(names):
            indices_by_name = primary_names if name_index < _PRIMARY_NAME_COUNT else synonyms
            indices_by_name.setdefault(_normalize_name(name), set()).add(output_index)
    return synonyms | primary_names


def _get_declared_names(module: nn.Module) -> list[str]:
    """Return the class name of each output of `module`, or an empty list if it declares none."""
    if isinstance(names := getattr(module, "classes", None), list | tuple):
        return [str(name) for name in names]
    if isinstance(indices := getattr(module, "class_to_idx", None), Mapping):
        return [str(name) for name in sorted(indices, key=indices.__getitem__)]
    names_by_index = getattr(getattr(module, "config", None), "id2label", None) or {}
    return [names_by_index[index] for index in sorted(names_by_index, key=int)]


def _normalize_names(names: Sequence[str]) -> list[str]:
    """Return the normalized `names`, leaving as they are those that would become equal."""
    keys = [_normalize_name(name) for name in names]
    counts = Counter(keys)
    return [key if counts[key] == 1 else name for key, name in zip(keys, names, strict=True)]


def _normalize_name(name: str) -> str:
    """Return `name` case-folded, with spaces for underscores."""
    return name.casefold().replace("_", " ")
