"""Copies an ONNX file's protobuf messages, seeking past the data of large tensors."""

import os
from typing import BinaryIO

from graphstore.limits import MAX_NESTING, MAX_NODES, MAX_ONNX_STRUCTURE_BYTES, check_limit

# A message up to this size is copied unopened, which keeps shape constants and is fast.
_SMALL_MESSAGE_BYTES = 16_384
# Every route from a model to a tensor: message -> field number -> message.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_TENSOR_DATA_FIELDS = frozenset([4, 5, 6, 7, 9, 10, 11])
_STRING_DATA, _EXTERNAL_DATA = 6, 13
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_LONGEST_HEADER_BYTES = 20
# The tags of one byte that a length follows. A length of two bytes is always that of a small message.
_SHORT_TAGS = frozenset(field << 3 | _DELIMITED for field in range(1, 16))
_NODE_TAG = 1 << 3 | _DELIMITED
# Short, since the end of a window may be a weight.
_WINDOW_BYTES = 2048
# A subgraph is three messages deep: node, attribute, graph.
_MAX_MESSAGE_DEPTH = 3 * MAX_NESTING + 6
_MAX_FIELDS = 10 * MAX_NODES


class MalformedError(Exception):
    pass


def strip_weights(stream: BinaryIO) -> bytes:
    return _Stripper(stream).message("model", 0, stream.seek(0, os.SEEK_END), 0)


class _Stripper:
    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.copied_bytes = 0
        self.nodes = 0
        self.fields = 0

    def message(self, kind: str, position: int, end: int, depth: int) -> bytes:
        check_limit(depth // 3, _MAX_MESSAGE_DEPTH // 3, "levels of nested subgraphs")
        routes = _ROUTES[kind]
        parts: list[bytes] = []
        uncopied = position
        text_bytes = 0
        while position < end:
            if kind == "graph" and (position := self.past_small_fields(position, end)) == end:
                break
            start = position
            tag, data_start, position = self.field(start)
            if position > end:
                raise MalformedError("the file is truncated, or is not an ONNX model")
            child = routes.get(tag >> 3) if tag & 7 == _DELIMITED else None
            if child == "node":
                self.nodes += 1
                check_limit(self.nodes, MAX_NODES, "nodes")
            if kind == "tensor" and tag >> 3 in _TENSOR_DATA_FIELDS:
                parts.append(self.copy(uncopied, start))
                uncopied = position
                text_bytes += position - data_start if tag >> 3 == _STRING_DATA else 0
            elif child and position - data_start > _SMALL_MESSAGE_BYTES:
                parts.append(self.copy(uncopied, start))
                body = self.message(child, data_start, position, depth + 1)
                parts.append(_delimited(tag >> 3, body))
                uncopied = position
        parts.append(self.copy(uncopied, end))
        if text_bytes:
            # The length of strings does not follow from the shape, so it is kept as a side file's would be.
            entry = _delimited(1, b"length") + _delimited(2, b"%d" % text_bytes)
            parts.append(_delimited(_EXTERNAL_DATA, entry))
        return b"".join(parts)

    def past_small_fields(self, start: int, end: int) -> int:
        """A shortcut over the run of small messages that most of a graph is. It stops at anything else."""
        self.stream.seek(start)
        window = self.stream.read(min(end - start, _WINDOW_BYTES))
        at = fields = nodes = 0
        last_header, room = len(window) - 3, end - start
        while at <= last_header:
            tag, size = window[at], window[at + 1]
            if size < 0x80:
                after = at + 2 + size
            elif window[at + 2] < 0x80:
                after = at + 3 + (size & 0x7F | window[at + 2] << 7)
            else:
                break
            if tag not in _SHORT_TAGS or after > room:
                break
            at, fields = after, fields + 1
            if tag == _NODE_TAG:
                nodes += 1
        self.fields += fields
        self.nodes += nodes
        check_limit(self.nodes, MAX_NODES, "nodes")
        return start + at

    def field(self, start: int) -> tuple[int, int, int]:
        """The tag of the field at `start`, where its data begins, and where it ends."""
        self.fields += 1
        if self.fields > _MAX_FIELDS:
            check_limit(self.fields, _MAX_FIELDS, "protobuf fields")
        self.stream.seek(start)
        header = self.stream.read(_LONGEST_HEADER_BYTES)
        tag, used = _decode_varint(header, 0)
        wire_type = tag & 7
        if tag < 8 or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise MalformedError("not an ONNX model, or a damaged one")
        if wire_type in (_FIXED64, _FIXED32):
            return tag, start + used, start + used + (8 if wire_type == _FIXED64 else 4)
        number, used = _decode_varint(header, used)
        return tag, start + used, start + used + (number if wire_type == _DELIMITED else 0)

    def copy(self, start: int, end: int) -> bytes:
        self.copied_bytes += end - start
        check_limit(self.copied_bytes, MAX_ONNX_STRUCTURE_BYTES, "bytes of ONNX structure, weights aside")
        self.stream.seek(start)
        return self.stream.read(end - start)


def _decode_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    for byte in data[position : position + 10]:
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise MalformedError("the file is truncated, or is not an ONNX model")


def _delimited(field: int, data: bytes) -> bytes:
    return _encode_varint(field << 3 | _DELIMITED) + _encode_varint(len(data)) + data


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
