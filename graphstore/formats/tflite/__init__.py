"""TensorFlow Lite flatbuffers. The file is mapped, so the pages that hold weights are never read."""

import mmap
import struct
from typing import BinaryIO

from graphstore.errors import ModelError
from graphstore.formats.source import ReadOptions, Source
from graphstore.formats.tflite.convert import convert_model
from graphstore.formats.tflite.flatbuffer import DamagedError, Flatbuffer
from graphstore.ir.graph import Graph
from graphstore.limits import check_limit

# Offsets are 32 bits wide. A larger model keeps its weights after the flatbuffer.
_MAX_UNMAPPED_BYTES = 2**31
_ASTRAY = "an offset or a field in it makes no sense"


def read(source: Source, options: ReadOptions) -> Graph:
    with source.open() as stream:
        data = _contents(stream)
    try:
        graph = convert_model(Flatbuffer(data))
        graph.metadata["file_bytes"] = len(data)
        return graph
    except DamagedError as error:
        cause = str(error)
    except (struct.error, ArithmeticError, LookupError, ValueError):
        # The generated accessors check nothing, and fail in many ways on an offset that leads astray.
        cause = _ASTRAY
    except TypeError as error:
        # This is how flatbuffers refuses a negative offset. Any other is a fault of ours.
        if not str(error).startswith("bad number"):
            raise
        cause = _ASTRAY
    raise ModelError(f"a damaged or truncated TFLite file: {cause}. Download or convert it again")


def _contents(stream: BinaryIO) -> bytes | mmap.mmap:
    try:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:  # it is not a local file
        check_limit(stream.seek(0, 2), _MAX_UNMAPPED_BYTES, "bytes to fetch of a TFLite file; download it first")
        stream.seek(0)
        return stream.read()
