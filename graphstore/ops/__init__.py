"""Operators. Each has one home: its shape rule, folding, cost and traits stand in the module of its family."""

from importlib import import_module
from pkgutil import iter_modules

from graphstore.version import COST_VERSION as COST_VERSION

# These copy the traits of other operators, so they come last.
for _module in sorted(iter_modules(__path__), key=lambda module: module.name in ("aliases", "tflite")):
    import_module(f"{__name__}.{_module.name}")
