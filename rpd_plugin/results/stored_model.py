"""The base of pydantic models that are also read-only mappings from stored names to values."""

import math
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict

_T = TypeVar("_T")
_OMIT_IF_UNSET = object()

# A field that is stored only if it was passed to the constructor. Other fields are always stored.
Omittable = Annotated[_T | None, _OMIT_IF_UNSET]


class Metric(NamedTuple):
    """A value and its interval, stored as `NAME`, `NAME_low` and `NAME_high`.

    `Metric()` is an undefined metric, whose three values are stored as null.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None


METRIC_SUFFIXES = ("", "_low", "_high")


class _StoredField(NamedTuple):
    """The attribute behind one stored name."""

    attribute: str
    metric_index: int | None
    is_omittable: bool


class StoredModel(BaseModel, Mapping[str, Any]):
    """An immutable model. Attributes have Python names, and mapping keys are stored names.

    A field's stored name is its `serialization_alias`, or else its name. So `row.auroc.low` and
    `row["auc_low"]` are the same value. An instance equals any mapping with the same items.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Validate a mapping with stored names. Raises `pydantic.ValidationError`."""
        stored_fields = _get_stored_fields(cls)
        arguments: dict[str, Any] = {}
        for key, value in stored.items():
            field = stored_fields.get(key)
            if field is None:
                arguments[key] = value
            elif field.metric_index is None:
                arguments[field.attribute] = value
            else:
                arguments.setdefault(field.attribute, [None] * 3)[field.metric_index] = value
        return cls.model_validate(arguments)

    def to_dict(self) -> dict[str, Any]:
        """Return the items as a plain dict, which `json.dumps` accepts."""
        return {key: self[key] for key in self}

    def to_record(self) -> dict[str, Any]:
        """Return every field by Python name, with metrics flattened and undefined ones as NaN."""
        record = {}
        for attribute, metric_index, _ in _get_stored_fields(type(self)).values():
            value = getattr(self, attribute)
            if metric_index is None:
                record[attribute] = _to_builtin(value)
            else:
                number = (value or Metric())[metric_index]
                column = attribute + METRIC_SUFFIXES[metric_index]
                record[column] = math.nan if number is None else number
        return record

    def __getitem__(self, key: str) -> Any:
        field = _get_stored_fields(type(self)).get(key)
        if field is None:
            return (self.model_extra or {})[key]
        if field.is_omittable and field.attribute not in self.model_fields_set:
            raise KeyError(key)
        value = getattr(self, field.attribute)
        if field.metric_index is not None and value is not None:
            return value[field.metric_index]
        return _to_builtin(value)

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        set_attributes = self.model_fields_set
        for key, field in _get_stored_fields(type(self)).items():
            if not field.is_omittable or field.attribute in set_attributes:
                yield key
        yield from self.model_extra or ()

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        return Mapping.__eq__(self, other)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}


@cache
def _get_stored_fields(model_class: type[StoredModel]) -> dict[str, _StoredField]:
    """Map each stored name of `model_class` to its attribute, in declaration order."""
    stored_fields = {}
    for attribute, field in model_class.model_fields.items():
        stored_name = field.serialization_alias or attribute
        is_omittable = _OMIT_IF_UNSET in field.metadata
        if field.annotation in (Metric, Metric | None):
            for index, suffix in enumerate(METRIC_SUFFIXES):
                stored_fields[stored_name + suffix] = _StoredField(attribute, index, is_omittable)
        else:
            stored_fields[stored_name] = _StoredField(attribute, None, is_omittable)
    return stored_fields


def _to_builtin(value: Any) -> Any:
    """Replace enum members and nested models with their stored form."""
    if value is None or type(value) in (str, float, int, bool, dict):
        return value
    if isinstance(value, list):
        return [_to_builtin(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return value.to_dict() if isinstance(value, StoredModel) else value
