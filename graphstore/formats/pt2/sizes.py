"""Symbolic sizes and guards, from sympy's `srepr` or Python's text to plain arithmetic. Parsed, never run."""

import ast
import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache

from graphstore.limits import MAX_EXPRESSION_CHARACTERS

# By the names of sympy's classes, and of Python's own syntax.
_INFIX = {
    "Add": " + ", "Sub": " - ", "Mul": "*", "Mult": "*", "Pow": "**", "PowByNatural": "**", "FloorDiv": "//",
    "CleanDiv": "//", "Rational": "/", "Div": "/", "Mod": "%", "PythonMod": "%",
    "Eq": " == ", "Equality": " == ", "Ne": " != ", "NotEq": " != ", "Unequality": " != ",
    "Lt": " < ", "StrictLessThan": " < ", "Le": " <= ", "LtE": " <= ", "LessThan": " <= ",
    "Gt": " > ", "StrictGreaterThan": " > ", "Ge": " >= ", "GtE": " >= ", "GreaterThan": " >= ",
}  # fmt: skip
_FUNCTIONS = {
    "And": "all", "Or": "any", "BitAnd": "bitwise_and", "BitOr": "bitwise_or", "BitXor": "bitwise_xor",
    "float": "tofloat", "int": "trunc", "ite": "where",
}  # fmt: skip
_PREFIX = re.compile(r"^(OpaqueUnaryFn_|BitwiseFn_|_?sym_)")
# Keeps escapes and number-keyword runs, which make the parser warn, away from it.
_PLAIN = re.compile(
    r"(?:[A-Za-z_]\w*+|\d++(?:\.\d*+)?+(?:e[-+]\d++)?+(?![A-Za-z_])|'[\w.+ -]*+'|[-+*/%=!<>&|^(),. \[\]])++", re.ASCII
)
# `srepr` spells out every symbol's assumptions.
_LONGEST_SREPR = 8 * MAX_EXPRESSION_CHARACTERS

# Gives the size that a guard reaches by a path of keys, such as x, 0 and then an axis or None.
Lookup = Callable[[list[str], int | None], str]
# A function or an operator, and its operands.
_Application = tuple[str, list[ast.expr]]


@lru_cache(maxsize=4096)
def expression_of(srepr: str) -> str | None:
    """None for what is not arithmetic."""
    return guard_of(srepr, None)


def guard_of(code: str, lookup: Lookup | None) -> str | None:
    """A guard names the inputs' sizes as `L['x'].size()[1]`."""
    if len(code) > _LONGEST_SREPR or not _PLAIN.fullmatch(code):
        return None
    try:
        return _text(ast.parse(code, mode="eval").body, False, lookup)
    except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError):
        return None


def _text(node: ast.expr, is_operand: bool, lookup: Lookup | None) -> str:
    if (application := _operation(node) or _call(node)) is None:
        return _atom(node, is_operand, lookup)
    name, operands = application
    if name in _INFIX:
        text = _INFIX[name].join(_text(operand, True, lookup) for operand in operands)
        return f"({text})" if is_operand else text
    name = _PREFIX.sub("", name)
    return f"{_FUNCTIONS.get(name, name.lower())}({', '.join(_text(o, False, lookup) for o in operands)})"


def _operation(node: ast.expr) -> _Application | None:
    """In Python's own syntax."""
    match node:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return "Eq", [operand, ast.Constant(0)]
        case ast.BinOp(left=left, op=op, right=right):
            return type(op).__name__, [left, right]
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            return type(comparison).__name__, [left, right]
        case ast.Compare(left=left, ops=[first, second], comparators=[middle, right]):
            return "And", [ast.Compare(left, [first], [middle]), ast.Compare(middle, [second], [right])]
        case ast.BoolOp(op=junction, values=tests):
            return type(junction).__name__, tests
        case ast.IfExp(test=test, body=chosen, orelse=other):
            return "Where", [test, chosen, other]
    return None


def _call(node: ast.expr) -> _Application | None:
    match node:
        case ast.Call(func=ast.Name(id="Float" | "Symbol" | "Integer" | "Identity")):
            return None
        case ast.Call(func=ast.Name(id="Not"), args=[operand]):
            return "Eq", [operand, ast.Constant(0)]
        case ast.Call(func=ast.Name(id="Piecewise"), args=[ast.Call(args=[chosen, test]), *rest]):
            return "Where", [test, chosen, ast.Call(node.func, rest, []) if rest else ast.Constant(0)]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(value=ast.Name(id="math" | "torch"), attr=name)):
            return name, node.args
    return None


def _atom(node: ast.expr, is_operand: bool, lookup: Lookup | None) -> str:
    match node:
        case ast.Constant(value=bool() as truth):
            return str(int(truth))
        case ast.Name(id="true" | "false" as truth_name):
            return str(int(truth_name == "true"))
        case ast.Constant(value=float() as number):
            return f"tofloat({Decimal(repr(number)):f})"
        case ast.Constant(value=value) | ast.Name(id=value):
            return str(value)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return f"(-{_text(operand, True, lookup)})"
        case ast.Call(func=ast.Name(id="Float"), args=[ast.Constant(value=str() as digits), *_]):
            return _text(ast.Constant(float(digits)), is_operand, lookup)
        case ast.Call(func=ast.Name(id="Symbol" | "Integer" | "Identity"), args=[inner, *_]):
            return _text(inner, is_operand, lookup)
        case ast.Subscript(value=ast.Call(func=ast.Attribute(value=owner, attr="size")), slice=index) if lookup:
            return f"({lookup(_path(owner), int(_text(index, False, None)))})"
        case ast.Subscript() | ast.Attribute() if lookup:
            return f"({lookup(_path(node), None)})"
    raise ValueError("not arithmetic")


def _path(node: ast.expr) -> list[str]:
    match node:
        case ast.Name(id="L"):
            return []
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)) | ast.Attribute(value=owner, attr=key):
            return [*_path(owner), str(key)]
    raise ValueError("not an input")
