"""The digest of a plugin's source code."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

lazy import psutil

from rpd_plugin.utils.hashing import hash_file, hash_values
from rpd_plugin.utils.plugin_importer import get_importer
from rpd_plugin.utils.source_finder import SourceFinder

_DYNAMIC_LOADERS = {
    "__import__",
    "exec",
    "import_module",
    "run_path",
    "SourceFileLoader",
    "spec_from_file_location",
}


@dataclass(frozen=True)
class PluginSource:
    """The code behind a class.

    Attributes:
        file: The file that defines the class.
        digest: Covers that file, the plugin's own modules that it imports, and the files beside
            them that their string literals name. Comments and docstrings do not count.
        module_names: The names of those modules.
        is_complete: Whether `digest` is certain to cover the code that runs.
    """

    file: Path
    digest: str
    module_names: frozenset[str]
    is_complete: bool


def inspect_source(cls: type) -> PluginSource | None:
    """Return the source of `cls`, or None if it has no file, as in a notebook, or is local."""
    module = sys.modules.get(cls.__module__)
    file = Path(getattr(module, "__file__", None) or "").resolve()
    if file.suffix != ".py" or not file.is_file() or "<locals>" in cls.__qualname__:
        return None
    package = getattr(module, "__package__", None) or ""
    if importer := get_importer(cls):
        finder = importer.finder
        roots = {importer.file: "", file: package.removeprefix(importer.prefix)}
    else:
        package_names = package.split(".") if package else []
        finder = SourceFinder(file.parents[len(package_names)], package.partition(".")[0])
        roots = {file: package}

    parts, names, is_complete = _read_modules(finder, roots)
    if importer is None:  # the process may hold an earlier version of an ordinary module
        start_time = psutil.Process().create_time()
        is_complete &= not any(
            path != file and name in sys.modules and path.stat().st_mtime > start_time
            for name, path in names.items()
        )
    digest = hash_values(cls.__qualname__, sorted(parts))
    return PluginSource(file, digest, frozenset(names), is_complete)


def _read_modules(
    finder: SourceFinder, roots: dict[Path, str]
) -> tuple[list[list[str]], dict[str, Path], bool]:
    """Follow the imports of the files `roots`, each given with its package.

    Returns:
        What to hash for each file, the files of imported modules by name, and whether every
        import could be followed.
    """
    parts: dict[Path, list[str]] = {}
    files: dict[str, Path] = {}
    is_complete = True
    pending = [("", file, package) for file, package in roots.items()]
    for name, file, package in pending:
        if file in parts:
            continue
        try:
            tree = ast.parse(finder.read_source(file))
        except SyntaxError:  # an extension module, or a file whose import would fail
            parts[file] = [hash_file(file), name]
            continue
        for imported_name in _list_imports(tree, package):
            if (spec := finder.find_spec(imported_name)) and spec.origin:
                path = files[imported_name] = Path(spec.origin)
                is_package = spec.submodule_search_locations is not None
                parent = imported_name if is_package else imported_name.rpartition(".")[0]
                pending.append((imported_name, path, parent))
        is_complete &= not _has_dynamic_import(tree)
        code = _dump_code(tree)
        parts[file] = [code, *map(hash_file, _list_named_files(tree, file.parent))]
        parts[file] += [] if file in roots else [name]
    return list(parts.values()), files, is_complete


def _list_imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Yield each name that `tree` may import, even lazily or in a function, and its parents."""
    for node in ast.walk(tree):
        names = []
        match node:
            case ast.Import(names=aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):  # a relative import outside a package
                    base = importlib.util.resolve_name("." * level + (module or ""), package)
                    names = [f"{base}.{alias.name}" for alias in aliases]
            case ast.Assign(targets=[ast.Name(id="__all__")], value=members) if package:
                literals = [each for each in ast.walk(members) if isinstance(each, ast.Constant)]
                names = [f"{package}.{literal.value!s}" for literal in literals]
        for name in names:
            yield from accumulate(name.split("."), "{}.{}".format)


def _has_dynamic_import(tree: ast.AST) -> bool:
    """Return whether `tree` may load code that `_list_imports` cannot name or locate."""
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _DYNAMIC_LOADERS:
                return True
            case ast.FunctionDef() if "sys.path" in ast.unparse(node):
                return True
    return False


def _list_named_files(tree: ast.AST, directory: Path) -> list[Path]:
    """Return the files that the string literals of `tree` name, relative to `directory`."""
    literals = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    paths = (directory / value for value in literals if isinstance(value, str))
    return [path for path in paths if path.is_file()]


def _dump_code(tree: ast.AST) -> str:
    """Strip `tree` of docstrings, and of fields that newer Pythons add, and return its dump."""
    for node in ast.walk(tree):
        vars(node).pop("is_lazy", None)  # when an import happens changes no score
        if vars(node).get("type_params") == []:
            del vars(node)["type_params"]
        documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return ast.dump(tree, show_empty=True)
