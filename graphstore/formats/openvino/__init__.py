"""OpenVINO IR: the layers are in an XML file, and the weights in the .bin file beside it."""

from graphstore.formats.assembly import refusing_damage
from graphstore.formats.openvino.convert import convert_network
from graphstore.formats.openvino.document import parse_network
from graphstore.formats.source import ReadOptions, Source, file_name
from graphstore.ir.graph import Graph


def read(source: Source, options: ReadOptions) -> Graph:
    with refusing_damage("OpenVINO file"), source.open() as stream:
        network, xml_bytes = parse_network(stream), stream.tell()
        if not (weights := source.beside(f"{file_name(source).stem}.bin")):
            return convert_network(network, None)
        with weights.open() as data:
            graph = convert_network(network, data)
            graph.metadata["file_bytes"] = xml_bytes + data.seek(0, 2)
        return graph
