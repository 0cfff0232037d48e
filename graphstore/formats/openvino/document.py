"""The XML of an OpenVINO IR, as layers and edges."""

import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from graphstore.errors import ModelError, NotAModelError
from graphstore.formats.assembly import DamagedError
from graphstore.ir.dtypes import find_dtype
from graphstore.limits import MAX_XML_BYTES, check_limit

_OLDEST_VERSION = 10
_CHUNK_BYTES = 2**20
_DTYPES = {
    "boolean": "bool",
    "bool": "bool",
    "f4e2m1": "float4e2m1",
    "f8e8m0": "float8e8m0",
    "u3": "uint3",
    "u6": "uint6",
}
_INTEGER = re.compile(r"-?\d{1,19}", re.ASCII)
_REAL = re.compile(r"-?\d{1,400}(\.\d{0,40})?(e[-+]?\d{1,3})?", re.ASCII | re.IGNORECASE)
# These are lists even with one member.
_LISTS = re.compile(r"strides|dilations|kernel|pads_(begin|end)|output_padding|\w+_mask|shape")


class Port(NamedTuple):
    id: str
    name: str
    dtype: str | None
    shape: list[int | None]


class Layer(NamedTuple):
    id: str
    name: str
    type: str
    # The opset that its definition is from.
    version: int
    attributes: dict[str, Any]
    input_ports: list[str]
    outputs: list[Port]
    # The constants inside its bodies, for control flow.
    inner: list["Layer"]


class Network(NamedTuple):
    name: str
    version: int
    producer: str | None
    layers: list[Layer]
    # The layer and port that feed each layer and port.
    sources: dict[tuple[str, str], tuple[str, str]]


class _Builder(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        """Only a DTD can declare entities, which may expand without bound."""
        raise NotAModelError("an XML file with a DTD, which no OpenVINO model has")


def parse_network(stream: BinaryIO) -> Network:
    check_limit(stream.seek(0, 2), MAX_XML_BYTES, "bytes of XML")
    stream.seek(0)
    parser = ElementTree.XMLParser(target=_Builder())
    try:
        while chunk := stream.read(_CHUNK_BYTES):
            parser.feed(chunk)
        root = parser.close()
    except ElementTree.ParseError as error:
        raise DamagedError(f"its XML is not well formed ({error})") from None
    if root.tag != "net":
        raise NotAModelError("an XML file, but not an OpenVINO model")
    if (version := int(root.attrib["version"])) < _OLDEST_VERSION:
        raise ModelError(f"an OpenVINO IR of version {version}, from before 2020. Convert its source again with ovc")
    sources = {
        (edge.attrib["to-layer"], edge.attrib["to-port"]): (edge.attrib["from-layer"], edge.attrib["from-port"])
        for edge in root.iterfind("edges/edge")
    }
    release = root.find("rt_info/Runtime_version")
    producer = None if release is None else f"OpenVINO {release.get('value', '').partition('-')[0]}"
    return Network(root.get("name", ""), version, producer, list(map(_layer, root.iterfind("layers/layer"))), sources)


def dtype_of(name: str) -> str | None:
    return _DTYPES.get(name.lower()) or find_dtype(name)


def _layer(element: Element, is_inner: bool = False) -> Layer:
    data = element.find("data")
    opset = re.fullmatch(r"opset(\d{1,3})", element.get("version", ""), re.ASCII)
    return Layer(
        element.attrib["id"],
        element.get("name") or f"layer_{element.attrib['id']}",
        element.attrib["type"],
        int(opset[1]) if opset else 0,
        {} if data is None else {key: _value(key, text) for key, text in data.items()},
        [port.attrib["id"] for port in element.iterfind("input/port")],
        list(map(_port, element.iterfind("output/port"))),
        [] if is_inner else list(_inner_constants(element)),
    )


def _inner_constants(element: Element) -> Iterator[Layer]:
    for inner in element.iterfind("*//layer[@type='Const']"):
        yield _layer(inner, is_inner=True)


def _port(element: Element) -> Port:
    sizes = [int(dim.text or "") for dim in element.iterfind("dim")]
    # It lists every name that the tensor has had, with a backslash before a comma within one.
    name = re.split(r"(?<!\\),", element.get("names", ""))[0].replace("\\,", ",")
    dtype = dtype_of(element.get("precision", ""))
    return Port(element.attrib["id"], name, dtype, [size if size >= 0 else None for size in sizes])


def _value(key: str, text: str) -> Any:
    if _LISTS.fullmatch(key):
        parts = [part.strip() for part in text.split(",") if part.strip()]
        return [int(part) if _INTEGER.fullmatch(part) or key != "shape" else part for part in parts]
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _REAL.fullmatch(text) else text
