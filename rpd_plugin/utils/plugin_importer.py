"""Runs a plugin file and its helper modules under private names.

They get their own `__import__`, so they neither read nor replace the modules of the host or of
another plugin, and each load compiles them from source.
"""

import builtins
import importlib
import importlib.util
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import LazyImportType, ModuleType
from typing import Any

from rpd_plugin.utils.hashing import hash_values
from rpd_plugin.utils.source_finder import SourceFinder

PLUGIN_PREFIX = "rpd_plugin_file_"


class PluginImporter:
    """One load of the plugin `file`.

    Attributes:
        prefix: What precedes the name of each of its modules in `sys.modules`.
        name: The name of the module of `file`, without `prefix`.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self.prefix = f"{PLUGIN_PREFIX}{hash_values(str(file))[:8]}_"
        self.name = file.stem.replace(".", "_")
        self.finder = SourceFinder(file.parent)
        self._modules: dict[str, ModuleType] = {}
        self._lock = threading.RLock()
        self._builtins = vars(builtins) | {
            "__import__": self._import,
            "__lazy_import__": self._import_lazily,
        }
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self.import_module, __getattr__=partial(getattr, importlib)
        )

    def run_plugin(self) -> None:
        """Replace the modules of an earlier load, run `file`, and restore `sys.path`."""
        for name in [name for name in list(sys.modules) if name.startswith(self.prefix)]:
            del sys.modules[name]
        host_path, host_entries = sys.path, list(sys.path)
        try:
            self._run_module(self.name, ModuleSpec(self.name, None, origin=str(self.file)))
            self.finder.adopt_added_directories()
        finally:
            host_path[:] = host_entries
            sys.path = host_path

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        """Return the plugin's own module `name`, or else what `importlib.import_module` does."""
        name = importlib.util.resolve_name(name, package).removeprefix(self.prefix)
        if not self._is_own_module(name):
            return importlib.import_module(name)
        parent_name, _, child_name = name.rpartition(".")
        with self._lock:
            parent = self.import_module(parent_name) if parent_name else None
            if name not in self._modules:
                if (spec := self.finder.find_spec(name)) is None:
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)
                self._run_module(name, spec)
                # The parent's `lazy from .child import child` keeps its binding.
                if parent and type(vars(parent).get(child_name)) is not LazyImportType:
                    setattr(parent, child_name, self._modules[name])
            return self._modules[name]

    def _is_own_module(self, name: str) -> bool:
        return self.finder.find_spec(name.partition(".")[0]) is not None

    def _run_module(self, name: str, spec: ModuleSpec) -> None:
        """Create and run the private module for `spec`, as found by `self.finder`."""
        if isinstance(spec.loader, ExtensionFileLoader):  # its name selects its C entry point
            module = self._modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return
        private_name = self.prefix + name
        loader = SourceFileLoader(private_name, spec.origin) if spec.origin else None
        private_spec = ModuleSpec(private_name, loader, origin=spec.origin)
        private_spec.submodule_search_locations = spec.submodule_search_locations
        private_spec.has_location = loader is not None
        module = importlib.util.module_from_spec(private_spec)
        vars(module).update(__builtins__=self._builtins, __plugin_importer__=self)
        self._modules[name] = sys.modules[private_name] = module
        try:
            if spec.origin:  # cached bytecode would miss an edit made within the same second
                source = self.finder.read_source(Path(spec.origin))
                exec(compile(source, spec.origin, "exec"), vars(module))
        except BaseException:
            del self._modules[name], sys.modules[private_name]
            raise

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """The plugin's `__import__`."""
        package = (globals or {}).get("__package__")
        name = importlib.util.resolve_name("." * level + name, package).removeprefix(self.prefix)
        if not self._is_own_module(name):
            module = builtins.__import__(name, globals, locals, fromlist)
            return self._importlib if module is importlib else module
        module = self.import_module(name)
        if not fromlist:
            return self.import_module(name.partition(".")[0])
        for member in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
            if not _has_member(module, member) and self.finder.find_spec(f"{name}.{member}"):
                self.import_module(f"{name}.{member}")
        return module

    def _import_lazily(
        self, name: str, globals: Any, locals: Any, fromlist: Any, level: int
    ) -> Any:
        """The plugin's `__lazy_import__`. Python's takes attributes from `sys.modules[name]`."""
        if level == 0 and self._is_own_module(name):
            name = self.prefix + name
        # Python accepts the call only in a module-level frame, whose `__import__` it later uses.
        namespace = {
            "__builtins__": self._builtins,
            "lazy_import": vars(builtins)["__lazy_import__"],
            "arguments": (name, globals, locals, fromlist, level),
        }
        return eval("lazy_import(*arguments)", namespace)


def _has_member(module: ModuleType, name: str) -> bool:
    try:
        return hasattr(module, name)
    except ImportCycleError:  # the package's own `lazy from . import name` is being resolved
        return False


def get_importer(cls: type) -> PluginImporter | None:
    """Return the importer of the plugin file that defined `cls`, or None for an ordinary module."""
    return getattr(sys.modules.get(cls.__module__), "__plugin_importer__", None)
