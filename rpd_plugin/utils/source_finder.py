"""Locates a plugin's own modules, as opposed to libraries, without importing them."""

import sys
from collections.abc import Iterable
from functools import cache
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, PathFinder
from pathlib import Path

_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
)
_SHARED_NAMES = sys.stdlib_module_names | {"rpd_plugin", "__main__"}
_SITE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


class SourceFinder:
    """Finds the modules of one load of a plugin.

    It searches `directory`, its ancestors on `sys.path`, and what the plugin adds to `sys.path`.

    Attributes:
        read_source: Returns a file's bytes as first read, so that the code that runs is the code
            that was hashed.
    """

    def __init__(self, directory: Path, own_package: str = "") -> None:
        """`own_package` is a top-level name that is the plugin's own even if it is installed."""
        self.read_source = cache(Path.read_bytes)
        self._own_package = own_package
        self._host_path = list(sys.path)
        host_directories = [Path(entry).resolve() for entry in sys.path]
        ancestors = [path for path in directory.parents if path in host_directories]
        self._directories = [directory, *ancestors]
        self._site_directories = [
            str(path) for path in host_directories if path.name in _SITE_DIRECTORY_NAMES
        ]
        self._specs: dict[str, ModuleSpec] = {}

    def find_spec(self, name: str) -> ModuleSpec | None:
        """Return the spec of the module `name` if it is the plugin's own, or else None."""
        if name not in self._specs:
            parent, _, child = name.rpartition(".")
            if parent:
                locations = getattr(self.find_spec(parent), "submodule_search_locations", None)
                spec = _search_directories(child, locations or ())
            else:
                spec = self._find_top_level_spec(name)
            if spec is None:
                return None
            self._specs[name] = spec
        return self._specs[name]

    def adopt_added_directories(self) -> None:
        """Search the entries added to `sys.path` since construction, in their order there."""
        # By identity, because a plugin may add a directory that the host has too.
        host_entry_ids = set(map(id, self._host_path))
        inserted, appended = (
            [Path(entry).resolve() for entry in entries if id(entry) not in host_entry_ids]
            for entries in (sys.path[: len(self._host_path)], sys.path[len(self._host_path) :])
        )
        self._directories = list(dict.fromkeys([*inserted, *self._directories, *appended]))

    def _find_top_level_spec(self, name: str) -> ModuleSpec | None:
        is_library = name in _SHARED_NAMES or PathFinder.find_spec(name, self._site_directories)
        if is_library and name != self._own_package:
            return None
        self.adopt_added_directories()
        spec = _search_directories(name, self._directories)
        return spec if spec and (spec.origin or _is_own_namespace(spec)) else None


def _is_own_namespace(spec: ModuleSpec) -> bool:
    """Return false for a directory without code, and for the checkout of an editable install."""
    directories = list(map(Path, spec.submodule_search_locations or ()))
    for finder in sys.meta_path:
        origin = getattr(finder.find_spec(spec.name, None), "origin", None)
        if origin and any(map(Path(origin).resolve().is_relative_to, directories)):
            return False
    return any(any(directory.rglob("*.py")) for directory in directories)


def _search_directories(name: str, directories: Iterable[str | Path]) -> ModuleSpec | None:
    """Return the first module or package called `name`, or else a namespace package."""
    namespace = ModuleSpec(name, None, is_package=True)
    namespace.submodule_search_locations = portions = list[str]()
    for directory in directories:
        # A new finder, since those in `sys.path_importer_cache` may miss a new file.
        if spec := FileFinder(str(directory), *_LOADERS).find_spec(name):
            if spec.origin:
                return spec
            portions += spec.submodule_search_locations or ()
    return namespace if portions else None
