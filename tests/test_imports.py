"""Imports run one way between modules too, those inside functions included. import-linter holds the packages' order."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import graphstore

PACKAGE = Path(graphstore.__file__).parent


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path, modules):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (member if member in modules else node.module for member in members)


def test_no_module_imports_itself_through_others():
    modules = {name_of(path): path for path in PACKAGE.rglob("*.py")}
    imports = {name: set(imports_of(path, modules)) for name, path in modules.items()}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError, with the circle
    assert order.index("graphstore.db.spelling") < order.index("graphstore.db.connection")
