"""Small models and shortcuts that many tests use."""

import os
import sys
from pathlib import Path

import onnx
import onnx.parser

import graphstore
from graphstore.analysis import analyse
from graphstore.analysis.results import Sizes
from graphstore.formats import read_graph
from graphstore.formats.source import LocalFile, ReadOptions
from graphstore.rewrites import Deriver, Recipe

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
EXAMPLES = Path(graphstore.__file__).parent / "examples"
COMMAND = [sys.executable, "-m", "graphstore"]


def sweep_size(sample, whole):
    """How many cases of a long sweep to run. CI runs the whole."""
    return whole if os.environ.get("GRAPHSTORE_TEST_ALL") else sample


def onnx_model(text, weights=(), opset=21):
    """A model from ONNX's text syntax. `weights` are TensorProtos, such as those of `weight`."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "custom": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(weights)
    return model


def weight(name, *shape, dtype=onnx.TensorProto.FLOAT):
    """A weight whose data is in a side file that does not exist."""
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=dtype, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="absent.bin")
    return tensor


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def summary_of(store, model):
    return store.summary(model).to_dicts()[0]


class Analysed:
    """A model read and costed with no database, for tests of shapes and rules."""

    def __init__(self, path, dims=None, input_shapes=None):
        self.graph = read_graph(LocalFile(str(path)), ReadOptions())
        analysis = analyse(self.graph, Sizes(dims or {}, input_shapes or {}))
        names = [tensor.name for tensor in self.graph.tensors]
        self.binding = analysis.shapes.binding
        self.specs = dict(zip(names, analysis.shapes.specs))
        self.roles = dict(zip(names, analysis.costs.roles))
        self.nodes = analysis.costs.nodes
        self.node_params = analysis.costs.node_params
        self.reason = analysis.costs.first_unknown_reason
        self.__dict__.update(analysis.costs.totals)

    def shape(self, name):
        shape = self.specs[name].shape
        return None if shape is None else list(shape)


def dense(width, layers=1):
    """`layers` of (batch x width) @ (width x width) and Relu: batch * width^2 MACs each."""
    steps = "".join(f"m{i} = MatMul(x{i}, w{i}) x{i + 1} = Relu(m{i})\n" for i in range(layers))
    text = f"dense (float[batch, {width}] x0) => (float[batch, {width}] x{layers}) {{ {steps} }}"
    return onnx_model(text, [weight(f"w{i}", width, width) for i in range(layers)])


def contents_of(store):
    """Every row that describes a model, without what differs between two ingests of the same files."""
    tables = {"models": "* EXCLUDE (ingested_at)", "model_summary": "*", "op_totals": "*"}
    tables |= dict.fromkeys(["nodes", "tensors", "edges"], "*")
    with store.snapshot():
        return {t: sorted(map(repr, store.sql(f"SELECT {columns} FROM {t}"))) for t, columns in tables.items()}


def derived(graph, recipe, dims=None):
    """The analysis of a variant. `recipe` is the text of its flags."""
    return Deriver(graph).variant(Recipe.from_text(recipe), Sizes(dims or {}))
