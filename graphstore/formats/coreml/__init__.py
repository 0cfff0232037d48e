"""Core ML programs: the model.mlmodel in a .mlpackage, whose weights are in a file of their own."""

from google.protobuf.message import DecodeError

from graphstore.errors import ModelError
from graphstore.formats.assembly import DamagedError, refusing_damage
from graphstore.formats.coreml.convert import convert_model
from graphstore.formats.coreml.schema import model_class
from graphstore.formats.source import ReadOptions, Source
from graphstore.ir.graph import Graph
from graphstore.limits import MAX_COREML_BYTES, check_limit


def read(source: Source, options: ReadOptions) -> Graph:
    with source.open() as stream:
        check_limit(size := stream.seek(0, 2), MAX_COREML_BYTES, "bytes in a Core ML specification")
        stream.seek(0)
        data = stream.read()
    with refusing_damage("Core ML model"):
        try:
            model = model_class().FromString(data)
        except DecodeError:
            raise DamagedError("it is not a whole protobuf message") from None
        if not model.HasField("program"):
            raise ModelError(
                "a Core ML model that is not an ML program, such as a pipeline or an older neural network. "
                'Convert its source with coremltools.convert(model, convert_to="mlprogram")'
            )
        return convert_model(model, source, size)
