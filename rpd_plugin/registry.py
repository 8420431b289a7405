"""One registry of components, from this package, plugin files and entry points.

A bundled module is parsed, and not imported, until one of its names is requested.
"""

import ast
import importlib
import inspect
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from rpd_plugin import _bundled
from rpd_plugin.errors import (
    UsageError,
    format_exception,
    format_plugin_traceback,
    make_unknown_name_error,
)
from rpd_plugin.utils.class_parsing import (
    list_constructor_parameters,
    list_registered_names,
    parse_classes,
)
from rpd_plugin.utils.hashing import compute_component_digest, hash_values
from rpd_plugin.utils.plugin_importer import PLUGIN_PREFIX as PLUGIN_PREFIX
from rpd_plugin.utils.plugin_importer import PluginImporter
from rpd_plugin.utils.source_hash import PluginSource, inspect_source

ENTRY_POINT_GROUP = "rpd_plugin.detectors"

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# The kind of component, the package that holds such components, and its directory.
_BUNDLED_PACKAGES = (
    ("detector", "rpd_plugin.rpd", _PACKAGE_DIRECTORY / "rpd"),
    ("detector", "rpd_plugin._bundled.baselines", _bundled.ROOT / "baselines"),
    ("attack", "rpd_plugin.attacks", _PACKAGE_DIRECTORY / "attacks"),
    ("adaptive attack", "rpd_plugin.attacks.adaptive", _PACKAGE_DIRECTORY / "attacks/adaptive"),
    ("dataset", "rpd_plugin.datasets", _PACKAGE_DIRECTORY / "datasets"),
    ("protocol", "rpd_plugin.protocols", _PACKAGE_DIRECTORY / "protocols"),
)


@dataclass(frozen=True)
class RegistryEntry:
    """A registered component.

    Attributes:
        summary: The first line of the class's docstring.
        cls: The class, or None until its module has been imported.
        source: A plugin's code as it was loaded. None if it is bundled or has no file.
        source_digest: Changes with a plugin's code. None if it is bundled.
    """

    kind: str
    name: str
    summary: str
    module: str
    cls: Any = None
    source: PluginSource | None = None
    source_digest: str | None = None

    @property
    def version(self) -> int | None:
        """The version that the class itself declares. A subclass does not inherit one."""
        return vars(self.cls).get("version")

    @property
    def option_directories(self) -> list[Path]:
        """Where a path in an option may start, besides the working directory."""
        return [self.source.file.parent] if self.source else []

    def compute_identity(self, config: Mapping[str, Any]) -> str:
        """Return the digest that identifies this component with `config` in stored results."""
        revision = self.version or str(self.source_digest)
        return compute_component_digest(self.name, revision, config, self.option_directories)

    def compute_cache_digest(self, config: Mapping[str, Any]) -> str:
        """Return a digest that also changes with a plugin's source, whatever its version."""
        return hash_values(self.compute_identity(config), self.source_digest)


_loaded_entries: dict[tuple[str, str], RegistryEntry] = {}  # by kind and name


def register[Class: type](name: str) -> Callable[[Class], Class]:
    """Return a class decorator that registers a `Detector`, `Attack` or `Dataset` as `name`.

    Raises:
        UsageError: If another class of the same kind has that name.
    """
    if not isinstance(name, str) or not name.strip():
        raise UsageError('register needs a name: write @register("my_name") above the class.')

    def add_class(cls: Class) -> Class:
        if (kind := getattr(cls, "registry_kind", None)) is None:
            raise UsageError(f"{name!r} must be a subclass of Detector, Attack or Dataset.")
        bundled_entry = _scan_bundled_entries(kind).get(name)
        existing = _loaded_entries.get((kind, name), bundled_entry)
        entry = RegistryEntry(kind, name, _get_first_line(inspect.getdoc(cls)), cls.__module__, cls)
        entry = entry if bundled_entry else _attach_source(entry)
        if existing and not _is_redefinition(entry, existing):
            owner = existing.source.file if existing.source else existing.module
            raise UsageError(
                f"the {kind} name {name!r} is already taken by {owner}. Choose another."
            )
        _loaded_entries[kind, name] = entry
        return cls

    return add_class


def register_if_missing(cls: type) -> str:
    """Return the name under which `cls` is registered, which by default is its own `__name__`."""
    if names := [entry.name for entry in _loaded_entries.values() if entry.cls is cls]:
        return names[0]
    register(cls.__name__)(cls)
    return cls.__name__


def list_entries(kind: str) -> list[RegistryEntry]:
    """Return all known components of `kind`, sorted by name, without importing any."""
    installed = _list_installed_detectors() if kind == "detector" else {}
    loaded = {entry.name: entry for entry in _loaded_entries.values() if entry.kind == kind}
    return [
        entry for _, entry in sorted((installed | _scan_bundled_entries(kind) | loaded).items())
    ]


def get_entry(kind: str, name: str) -> RegistryEntry:
    """Return the component of `kind` called `name`, with its class imported.

    Raises:
        UsageError: If there is none, or its package fails to import.
    """
    if bundled_entry := _scan_bundled_entries(kind).get(name):
        importlib.import_module(bundled_entry.module)
    installed = _list_installed_detectors()
    if kind == "detector" and name in installed:  # even if it is known, so that a duplicate fails
        try:
            importlib.import_module(installed[name].module)
        except Exception as error:
            raise _make_load_error(f"the installed plugin {name!r}", error) from error
    if (kind, name) not in _loaded_entries:  # an installed module may register any kind and name
        for entry in installed.values():
            with suppress(Exception):
                importlib.import_module(entry.module)
    if (kind, name) not in _loaded_entries:
        raise make_unknown_name_error(kind, name, (entry.name for entry in list_entries(kind)))
    return _loaded_entries[kind, name]


def require_name(kind: str, name: str) -> None:
    """Raise the error of `get_entry` for an unknown `name`, without importing a known one."""
    if all(entry.name != name for entry in list_entries(kind)):
        get_entry(kind, name)


def list_option_names(kind: str, name: str) -> set[str] | None:
    """Return the options of a bundled component without importing it; None if they are unknown."""
    classes = {
        node.name: node for file, _ in _list_bundled_files(kind) for node in parse_classes(file)
    }
    for node in classes.values():
        if name in list_registered_names(node):
            return list_constructor_parameters(node, classes)
    return None


def load_plugin(file: str | Path) -> list[RegistryEntry]:
    """Run the Python `file` and its helper modules anew, and return the components it defines.

    Raises:
        UsageError: If `file` is not a Python file, or raises an exception.
    """
    path = Path(file).resolve()
    if path.suffix != ".py" or not path.is_file():
        raise UsageError(f"the plugin {file} is not a Python file. Check the path.")
    importer = PluginImporter(path)
    for key in _list_entry_keys(importer):
        del _loaded_entries[key]
    try:
        importer.run_plugin()
    except (Exception, SystemExit) as error:
        raise _make_load_error(f"the plugin {file}", error) from error
    for key in _list_entry_keys(importer):  # all the directories that it adds are now known
        _loaded_entries[key] = _attach_source(_loaded_entries[key])
    module_name = importer.prefix + importer.name
    return [entry for entry in _loaded_entries.values() if entry.module == module_name]


def _list_entry_keys(importer: PluginImporter) -> list[tuple[str, str]]:
    """Return the keys of the components that the plugin of `importer` and its helpers define."""
    entries = _loaded_entries.items()
    return [key for key, entry in entries if entry.module.startswith(importer.prefix)]


def _attach_source(entry: RegistryEntry) -> RegistryEntry:
    """Return `entry` with its source. Code that no digest covers gets a random one."""
    source = inspect_source(entry.cls)
    # Without a version, the digest is an identity and no cache key outlives the run.
    is_usable = source is not None and (source.is_complete or entry.version is None)
    digest = source.digest if source and is_usable else uuid.uuid4().hex
    return replace(entry, source=source, source_digest=digest)


def _is_redefinition(entry: RegistryEntry, existing: RegistryEntry) -> bool:
    """Return whether both are one class, as when a notebook cell or a shared helper runs again."""
    is_same_file = entry.source and existing.source and entry.source.file == existing.source.file
    is_same_name = existing.cls is None or existing.cls.__qualname__ == entry.cls.__qualname__
    return is_same_name and bool(is_same_file or entry.module == existing.module)


def _make_load_error(subject: str, error: BaseException) -> UsageError:
    cause = format_exception(error) + format_plugin_traceback(error)
    return UsageError(f"{subject} did not load: {cause}")


def _list_installed_detectors() -> dict[str, RegistryEntry]:
    """Return the detectors that installed packages declare as entry points, by name."""
    return _read_entry_points(tuple(sys.path))


@cache
def _read_entry_points(search_path: tuple[str, ...]) -> dict[str, RegistryEntry]:
    """Scan the installed packages once for each `search_path`, since that takes milliseconds."""
    return {
        point.name: RegistryEntry(
            "detector", point.name, f"Installed plugin ({point.value}).", point.module
        )
        for point in entry_points(group=ENTRY_POINT_GROUP)
    }


@cache
def _scan_bundled_entries(kind: str) -> dict[str, RegistryEntry]:
    """Return the bundled components of `kind` by name, from the syntax trees of their files."""
    entries: dict[str, RegistryEntry] = {}
    for file, module in _list_bundled_files(kind):
        for node in parse_classes(file) if b"@register(" in file.read_bytes() else ():
            for name in list_registered_names(node):
                if name in entries:
                    raise UsageError(f"{file} registers {name!r}, which is already taken.")
                summary = _get_first_line(ast.get_docstring(node))
                entries[name] = RegistryEntry(kind, name, summary, module)
    return entries


def _list_bundled_files(kind: str) -> Iterator[tuple[Path, str]]:
    """Yield each file of the packages that hold components of `kind`, with its module name."""
    for package_kind, package, directory in _BUNDLED_PACKAGES:
        for file in sorted(directory.glob("*.py")) if package_kind == kind else ():
            yield file, f"{package}.{file.stem}"


def _get_first_line(docstring: str | None) -> str:
    return (docstring or "").partition("\n")[0]
