"""MLIR text as its printer lays it out, with an operation to a line. The digits of large constants are passed over."""

import codecs
import re
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from graphstore.errors import ModelError, NotAModelError
from graphstore.formats.assembly import DamagedError
from graphstore.ir.dtypes import find_dtype
from graphstore.limits import MAX_NESTING, MAX_OPERATION_RESULTS, MAX_STABLEHLO_CHARACTERS, check_limit

_CHUNK_BYTES = 2**22
# More digits than any list of sizes has. They are replaced by a mark.
_LONG_DIGITS, ELIDED = b"0" * 16385, "~"
_DIGITS_AS_ZEROS = bytes(ord("0" if chr(byte) in "0123456789ABCDEF" else " ") for byte in range(256))
_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*+)"?')
_VALUE = re.compile(r"%[\w$.-]++(?:#\d{1,9})?")
_STATEMENT = re.compile(r'(?:(%[^=]*+)= *+)?(?:"(\d+)"|([\w.$]++))(.*)')
_TYPE = re.compile(r"tensor<(\*x|(?:(?:\d{1,19}|\?)x)*+)(?:!quant\.uniform<)?(complex<\w+>|\w+)|!stablehlo\.token")
_NUMBERS = r" = (array<i\d+[^>]*+>|dense<[^>]*+>|\[(?:[^][]|\[[^][]*+\])*+\]|-?\d+)"
_DTYPES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128", "f8E8M0FNU": "float8e8m0"}
_DTYPES |= {"f4E2M1FN": "float4e2m1"}
_MAX_LOCATION_HOPS = 4


class Type(NamedTuple):
    dtype: str | None
    shape: tuple[int | None, ...] | None


class Argument(NamedTuple):
    value: str
    type: Type
    # The name that JAX had for it, such as params['Dense_0']['kernel'].
    label: str | None
    # The symbolic dimension whose size it passes.
    dimension: str | None


@dataclass(slots=True)
class Operation:
    name: str
    results: list[str]
    # What follows its name, and its last region. A string in it is the number of one of `strings`.
    text: str
    strings: list[str]
    regions: list["Region"] = field(default_factory=list)

    @property
    def operands(self) -> list[str]:
        return _VALUE.findall(self.text)

    @property
    def result_types(self) -> list[Type]:
        """Both the short and the generic form end with them."""
        types = [_type(match) for match in _TYPE.finditer(self.text)]
        if len(types) < len(self.results):
            raise DamagedError(f"a {self.name} does not give the types of its results")
        return types[len(types) - len(self.results) :]

    def numbers(self, *keys: str) -> list[int]:
        """The integers of the first of these attributes that it has, flattened."""
        for key in keys:
            if match := re.search(rf"\b{key}{_NUMBERS}", self.text):
                return integers_in(match[1])
        return []

    def symbol(self, key: str = "") -> str:
        """The function that it names, after `key = ` if one is given."""
        match = re.search(rf'{key and key + " = "}@(?:"(\d+)"|([\w.$<>-]+))', self.text)
        return "" if match is None else match[2] or self.strings[int(match[1])]

    def string(self, key: str = "") -> str:
        match = re.search(rf'{key and key + " = "}"(\d+)"', self.text)
        return self.strings[int(match[1])] if match else ""


@dataclass(slots=True)
class Region:
    arguments: list[Argument] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


class Module(NamedTuple):
    name: str
    functions: dict[str, Region]
    # By their aliases.
    locations: dict[str, Operation]

    def scope_of(self, operation: Operation) -> str | None:
        """`Model.Dense_0`, from a location such as "jit(f)/Model/Dense_0/dot_general"."""
        holder: Operation | None = operation
        for _ in range(_MAX_LOCATION_HOPS):
            if holder is None:
                break
            location = holder.text.rpartition(" loc(")[2]
            if (name := re.match(r'"(\d+)"(?!:)', location)) and "/" in (path := holder.strings[int(name[1])]):
                return ".".join(part for part in path.split("/")[:-1] if "(" not in part) or None
            alias = re.search(r"#loc\d*", location)
            holder = self.locations.get(alias[0]) if alias else None
        return None


def integers_in(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"(?<![\w-])-?\d{1,19}", text)]


def _type(match: re.Match[str] | None) -> Type:
    if match is None:
        raise DamagedError("an argument is not a tensor")
    if match[2] is None:
        return Type("bool", (0,))  # a token orders effects, and holds nothing
    dtype = _DTYPES.get(match[2]) or find_dtype(re.sub(r"^ui", "u", re.sub(r"^f8E", "float8e", match[2])))
    sizes = match[1].split("x")[:-1]
    return Type(dtype, None if sizes == ["*"] else tuple(None if size == "?" else int(size) for size in sizes))


def _without_long_digits(chunk: bytes) -> bytes:
    """A regular expression would do, but takes many times as long over a file of gigabytes."""
    zeros, kept, end = chunk.translate(_DIGITS_AS_ZEROS) + b" ", [], 0
    while (start := zeros.find(_LONG_DIGITS, end)) >= 0:
        kept.append(chunk[end:start])
        end = zeros.index(b" ", start)
    return ELIDED.encode().join([*kept, chunk[end:]])


def _text_of(stream: BinaryIO) -> str:
    decoder, parts, length = codecs.getincrementaldecoder("utf-8-sig")("replace"), [], 0
    if stream.read(4) == b"ML\xefR":
        raise ModelError("MLIR bytecode. Save the text that the export's mlir_module() gives, and ingest that")
    stream.seek(0)
    while chunk := stream.read(_CHUNK_BYTES):
        parts.append(decoder.decode(_without_long_digits(chunk)))
        check_limit(
            length := length + len(parts[-1]), MAX_STABLEHLO_CHARACTERS, "characters of StableHLO, weights apart"
        )
    return "".join(parts)


def parse_module(stream: BinaryIO) -> Module:
    text, parser = _text_of(stream), _Parser()
    if "stablehlo." not in text and "@main" not in text:
        raise NotAModelError("not StableHLO text in UTF-8, as JAX's mlir_module() gives it")
    for line in text.splitlines():
        parser.take(line)
    if len(parser.open) > 1:
        raise DamagedError("it ends before its last brace")
    name, functions = "", {}
    operations = parser.open[0][1].operations
    for operation in operations:  # grows as modules are met
        if operation.name in ("module", "builtin.module") and operation.regions:
            name = name or operation.symbol()
            operations += operation.regions[0].operations
        elif operation.name == "func.func" and operation.regions:
            functions[operation.string("sym_name") or operation.symbol()] = operation.regions[0]
    return Module(name, functions, parser.locations)


class _Parser:
    def __init__(self) -> None:
        self.strings: list[str] = []
        self.locations: dict[str, Operation] = {}
        # Each region that is open, with its owner.
        self.open = [(Operation("", [], "", self.strings), Region())]

    def _set_aside(self, match: re.Match[str]) -> str:
        self.strings.append(match[1])
        return f'"{len(self.strings) - 1}"'

    def take(self, line: str) -> None:
        line = _STRING.sub(self._set_aside, line).partition("//")[0].strip()
        region = self.open[-1][1]
        if line.startswith("#loc"):
            alias, _, location = line.partition(" =")
            self.locations[alias] = Operation("", [], location, self.strings)
        elif line.startswith("}"):
            self._close(line)
        elif line.startswith("^"):
            region.arguments = self._arguments(line)
        elif line.startswith(("cond {", "reducer(")):
            self._open(region.operations[-1], line)
        elif match := _STATEMENT.fullmatch(line):
            name = match[3] or self.strings[int(match[2])]
            region.operations.append(operation := Operation(name, _results(match[1] or ""), match[4], self.strings))
            if line.endswith("{"):
                self._open(operation, line if name == "func.func" else "")
        elif line and not line.startswith(("#", "{-#")):
            raise DamagedError(f"the line {line[:40]!r} is not an operation")

    def _open(self, owner: Operation, header: str) -> None:
        check_limit(len(self.open), MAX_NESTING, "levels of nested regions")
        owner.regions.append(Region(self._arguments(header)))
        self.open.append((owner, owner.regions[-1]))

    def _close(self, line: str) -> None:
        if len(self.open) == 1:
            raise DamagedError("it closes a brace that is not open")
        owner, _ = self.open.pop()
        if line.endswith("{"):
            self._open(owner, "")
        else:
            owner.text += line

    def _arguments(self, header: str) -> list[Argument]:
        pieces = re.split(r"(%[\w$.-]++): ", header.partition(") -> ")[0])
        return [self._argument(value, text) for value, text in zip(pieces[1::2], pieces[2::2])]

    def _argument(self, value: str, text: str) -> Argument:
        stated = Operation("", [], text, self.strings)
        if (alias := re.search(r"loc\((#loc\d*)\)", text)) and alias[1] in self.locations:
            text = self.locations[alias[1]].text
        name = re.search(r'loc\("(\d+)"\)', text)
        label = self.strings[int(name[1])] if name else stated.string("jax.arg_info")
        return Argument(
            value, _type(_TYPE.match(stated.text)), label or None, stated.string("jax.global_constant") or None
        )


def _results(text: str) -> list[str]:
    """`%a:2` stands for `%a#0` and `%a#1`."""
    names = []
    for name, count in re.findall(r"(%[\w$.-]++)(?::(\d{1,9}))?", text):
        check_limit(int(count or 1), MAX_OPERATION_RESULTS, "results of an operation")
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names
