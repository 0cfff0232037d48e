"""The pieces that a language model's graph is made of, under Hugging Face's names."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from typing import Any

from graphstore.formats.llm.families import LLAMA_PATHS
from graphstore.formats.llm.layer_lists import UnsupportedConfigError
from graphstore.formats.llm.settings import Settings
from graphstore.ir.dims import Dim
from graphstore.ir.graph import NO_ATTRIBUTES, Graph, Node, Role, Tensor, attributes_of

Shape = tuple[Dim, ...]
# Sets how a weight is stored, given its name in GGUF.
Storage = Callable[[Tensor, str], None]

TOKENS = ("batch", "seq")
# By a part of the name in a config, such as gelu_pytorch_tanh.
_ACTIVATIONS = {"silu": "Swish", "swish": "Swish", "gelu": "Gelu", "relu": "Relu", "tanh": "Tanh", "mish": "Mish"}
# transformers writes these as a formula, whose steps eager training saves.
_GELU_FORMULAS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python")


class Parts:
    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        paths: dict[str, str],
        dtype: str,
        storage: Storage | None = None,
        in_file: Container[str] | None = None,
    ) -> None:
        """`in_file` has the names of a GGUF file's tensors, which alone say which biases there are."""
        self.graph, self.settings, self.dtype = graph, settings, dtype
        self.layer: int | None = None
        # The weights that quantisers convert.
        self.projections: set[int] = set()
        # What the last indexer of sparse attention chose.
        self.chosen_positions: int | None = None
        self._paths = LLAMA_PATHS | paths
        self._storage, self._in_file = storage, in_file

    def path(self, part: str) -> str:
        """The part "" is the layer itself."""
        if self.layer is None:
            return self._paths[part or "root"]
        return f"{self._paths['layer']}.{self.layer}.{self._paths[part] if part else ''}".rstrip(".")

    def shape(self, tensor_id: int) -> Shape:
        return self.graph.tensors[tensor_id].declared_shape or ()

    def input(self, name: str, shape: Shape, dtype: str | None = None, role: Role | None = None) -> int:
        self.graph.inputs.append(self.graph.add_tensor(Tensor(name, dtype or self.dtype, shape, declared_role=role)))
        return self.graph.inputs[-1]

    def output(self, tensor_id: int, name: str, role: Role | None = None) -> None:
        self.graph.tensors[tensor_id].name, self.graph.tensors[tensor_id].declared_role = name, role
        self.graph.outputs.append(tensor_id)

    def stored(
        self,
        part: str,
        kind: str,
        shape: Shape,
        is_projection: bool = False,
        role: Role = "weight",
        ending: str | None = None,
    ) -> int:
        """`kind` is weight or bias. With an `ending`, it is named by that and the path, not as a module's own."""
        name = self.path(part) + (f".{kind}" if ending is None else ending)
        tensor = Tensor(name, self.dtype, shape, is_stored=True, declared_role=role)
        if self._storage:
            self._storage(tensor, self._key(part, kind))
        tensor_id = self.graph.add_tensor(tensor)
        if is_projection:
            self.projections.add(tensor_id)
        return tensor_id

    def _key(self, part: str, kind: str) -> str:
        return ("" if self.layer is None else f"blk.{self.layer}.") + f"{part}.{kind}"

    def has(self, part: str, kind: str, by_config: bool) -> bool:
        return by_config if self._in_file is None else self._key(part, kind) in self._in_file

    def node(
        self,
        op_type: str,
        part: str,
        inputs: Sequence[int | None],
        shapes: Sequence[Shape],
        label: str = "",
        **values: Any,
    ) -> tuple[int, ...]:
        module = self.path(part)
        name = f"{module}.{label}" if label else module
        names = [f"{name}:{slot}" for slot in range(len(shapes))]
        outputs = tuple([self.graph.add_tensor(Tensor(n, self.dtype, shape)) for n, shape in zip(names, shapes)])
        domain, _, op_type = op_type.rpartition("::")
        attributes = attributes_of(values) if values else NO_ATTRIBUTES
        self.graph.add_node(Node(name, op_type, tuple(inputs), outputs, attributes, domain, module=module))
        return outputs

    def same_shape(self, op_type: str, part: str, inputs: Sequence[int], label: str = "", **values: Any) -> int:
        return self.node(op_type, part, inputs, [self.shape(inputs[0])], label, **values)[0]

    def split(self, part: str, x: int, widths: Sequence[int], label: str = "split") -> tuple[int, ...]:
        return self.node("Split", part, [x], [(*self.shape(x)[:-1], width) for width in widths], label, axis=-1)

    def project(
        self, part: str, x: int, width: int, bias: bool = False, weight: int | None = None, is_projection: bool = True
    ) -> int:
        *leading, depth = self.shape(x)
        transposed = self.settings.stores_transposed and self.layer is not None
        if weight is None:
            weight = self.stored(part, "weight", (depth, width) if transposed else (width, depth), is_projection)
        inputs = [x, weight, self.stored(part, "bias", (width,))] if self.has(part, "bias", bias) else [x, weight]
        return self.node("Gemm", part, inputs, [(*leading, width)], transB=int(not transposed))[0]

    def norm(self, part: str, x: int, shape: Shape | None = None, **values: Any) -> int:
        """`shape` is that of the scale, where each head is normalised apart. Those have no bias."""
        inputs = [x, self.stored(part, "weight", shape or self.shape(x)[-1:])]
        if not self.settings.uses_layer_norm:
            return self.same_shape("RMSNormalization", part, inputs, **values)
        bias = [] if shape else [self.stored(part, "bias", self.shape(x)[-1:])]
        return self.same_shape("LayerNormalization", part, inputs + bias)

    def activate(self, part: str, x: int) -> int:
        name = self.settings.hidden_act
        if name == "relu2":
            rectified = self.same_shape("Relu", part, [x], "act_fn")
            return self.same_shape("Mul", part, [rectified, rectified], "square")
        if name in _GELU_FORMULAS:
            return self.same_shape("Gelu", part, [x], "act_fn", written_out=1)
        for word, op_type in _ACTIVATIONS.items():
            if word in name.lower():
                return self.same_shape(op_type, part, [x], "act_fn")
        raise UnsupportedConfigError(f"the activation {name!r} is not built in")

    def drop(self, part: str, x: int, probability: float, label: str = "dropout") -> int:
        """It is a view, until the model is trained."""
        return self.same_shape("Dropout", part, [x], label, p=probability) if probability else x

    def look_up(self, part: str, input_name: str, rows: int) -> tuple[int, int]:
        """A new input's table, and its rows."""
        width = self.settings.hidden_size
        ids, table = self.input(input_name, TOKENS, "int64"), self.stored(part, "weight", (rows, width))
        return table, self.node("Gather", part, [table, ids], [(*TOKENS, width)])[0]

    def layers(self) -> Iterator[int]:
        """Enters each layer in turn."""
        whole = self.settings
        for self.layer in range(whole.num_hidden_layers):
            self.settings = whole.of_layer(self.layer)
            yield self.layer
        self.layer, self.settings = None, whole

    @cached_property
    def history(self) -> int:
        """An empty input that says how many positions came before, which a recurrent state's shape does not."""
        return self.input("history", ("past", 0), "int64")

    def past(self, kind: str, shape: Shape, dtype: str | None = None) -> int:
        return self.input(f"past_key_values.{self.layer}.{kind}", shape, dtype, "cache")

    def present(self, kind: str, tensor_id: int) -> None:
        self.output(tensor_id, f"present.{self.layer}.{kind}", "cache")
