"""Descriptions of classes from their syntax trees, without importing their modules."""

import ast
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path


@cache
def parse_classes(file: Path) -> list[ast.ClassDef]:
    """Return the top-level classes of the Python `file`."""
    return [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef)]


def list_registered_names(node: ast.ClassDef) -> Iterator[str]:
    """Yield the argument of each `@register("NAME")` decorator of `node`."""
    for decorator in node.decorator_list:
        match decorator:
            case ast.Call(func=ast.Name(id="register"), args=[ast.Constant(str(name))]):
                yield name


def list_constructor_parameters(
    node: ast.ClassDef, classes: Mapping[str, ast.ClassDef]
) -> set[str] | None:
    """Return the parameters of the `__init__` of `node`, or else its dataclass fields.

    Args:
        node: The class.
        classes: The possible base classes, by name. Other bases are taken to have no parameters.

    Returns:
        The names, or None if the constructor accepts any keyword.
    """
    is_dataclass = any(ast.unparse(each).startswith("dataclass") for each in node.decorator_list)
    names = set()
    for statement in node.body:
        match statement:
            case ast.FunctionDef(name="__init__", args=arguments):
                parameters = [*arguments.args[1:], *arguments.kwonlyargs]
                return None if arguments.kwarg else {parameter.arg for parameter in parameters}
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation):
                if is_dataclass and not ast.unparse(annotation).startswith("ClassVar"):
                    names.add(name)
    for base_name in classes.keys() & map(ast.unparse, node.bases):
        if (inherited := list_constructor_parameters(classes[base_name], classes)) is None:
            return None
        names |= inherited
    return names
