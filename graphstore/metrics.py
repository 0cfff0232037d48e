"""Each total of a model, declared once. The schema, sweeps, diffs, budgets, tables and charts read this."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

Kind = Literal["structure", "weights", "run", "bound", "note"]


class Total(NamedTuple):
    """A column of `model_summary`. `analysis/cost.py` works it out, and a migration adds it to older files."""

    name: str
    # A count or bytes may pass 2^63 and is shown rounded; a number is small and is shown in full.
    unit: Literal["count", "bytes", "number", "numbers by name", "sentences"]
    # Of the graph's shape; a cost of its weights; a cost of a run, which depends on the sizes; about what is unknown.
    kind: Kind
    label: str
    meaning: str
    # The total that stands in, as a lower bound, where this one is unknown.
    lower_bound: str | None = None
    # It is shown to people and compared by `diff`.
    is_headline: bool = True
    # It is left out of what people see while it is 0, or equal to the total of this name.
    usually: str | Literal[0] | None = None
    # NULL means that it does not apply to the model, not that it is unknown.
    is_optional: bool = False

    def is_telling(self, row: Mapping[str, Any]) -> bool:
        if self.is_optional:
            return row[self.name] is not None
        if isinstance(self.usually, str):
            return row[self.name] != row[self.usually]
        return self.usually is None or row[self.name] != 0


def _detail(name: str, meaning: str) -> Total:
    return Total(name, "number", "structure", name.replace("_", " "), meaning, is_headline=False)


TOTALS = {total.name: total for total in (
    Total("node_count", "number", "structure", "nodes", "Number of nodes, those in bodies included."),
    _detail("tensor_count", "Number of tensors."),
    _detail("input_count", "Number of inputs."),
    _detail("output_count", "Number of outputs."),
    _detail("op_counts", "Number of nodes of each op_type.")._replace(unit="numbers by name"),
    _detail("max_fan_in", "Most inputs of a node."),
    _detail("max_fan_out", "Most outputs of a node."),
    _detail("max_consumers", "Most nodes that read one tensor."),
    Total("depth", "number", "structure", "depth", "Nodes on the longest path."),
    Total("layer_depth", "number", "structure", "layer depth", "Most contractions on one path."),
    Total("params", "count", "weights", "params", "Logical elements of weights, a shared weight once."),
    Total("active_params", "count", "weights", "active params",
          "Parameters, less those of the experts that a token skips.", usually="params"),
    Total("trainable_params", "count", "weights", "trainable params",
          "Parameters that a training step updates; NULL for any other model.", is_optional=True),
    Total("weight_bytes", "bytes", "weights", "weights",
          "Bytes of weights as stored, with quantisation scales and blocks."),
    Total("flash_bytes", "bytes", "weights", "flash",
          "Bytes of the whole file, for a format that a device loads as it is; NULL for any other.",
          is_optional=True),
    Total("macs", "count", "run", "MACs",
          "Multiply-accumulates of contractions. NULL if any part is unknown.", lower_bound="known_macs"),
    Total("flops", "count", "run", "FLOPs",
          "2 x macs, plus other arithmetic. NULL if any part is unknown.", lower_bound="known_flops"),
    Total("memory_bytes", "bytes", "run", "traffic",
          "Traffic: bytes read and written by all nodes. NULL if any part is unknown."),
    Total("peak_activation_bytes", "bytes", "run", "peak",
          "Most bytes live at one step, inputs and KV cache included."),
    Total("kv_cache_bytes", "bytes", "run", "KV cache",
          "Bytes of the attention cache after this step; 0 if there is none.", usually=0),
    Total("footprint_bytes", "bytes", "run", "footprint",
          "Memory needed to run: weights, buffers and the activation peak."),
    Total("known_macs", "count", "bound", "known MACs",
          "MACs of the nodes whose cost is known: a lower bound.", is_headline=False),
    Total("known_flops", "count", "bound", "known FLOPs",
          "FLOPs of the nodes whose cost is known: a lower bound.", is_headline=False),
    Total("unknown_nodes", "number", "bound", "unknown nodes",
          "Nodes that are missing from the lower bounds.", is_headline=False),
    Total("assumptions", "sentences", "note", "assumptions",
          "What was chosen where the file does not settle a number, a sentence each. Usually empty.",
          is_headline=False),
    Total("kernel_count", "number", "structure", "kernels",
          "Number of kernels of a fused model; NULL for any other.", is_optional=True),
    Total("link_bytes", "bytes", "run", "link traffic",
          "Bytes that one rank of a sharded model sends to the others; 0 for any other.", usually=0),
)}  # fmt: skip


def totals_of(*kinds: Kind) -> tuple[str, ...]:
    return tuple(name for name, total in TOTALS.items() if total.kind in kinds)


# The measured metric that calibrations learn from and predict.
LATENCY = "latency_ms"
# A server's, at the sizes prompt, generate and batch.
TOKEN_TIMES = ("first_token_ms", "next_token_ms")

HEADLINES = tuple(name for name, total in TOTALS.items() if total.is_headline)
SWEPT = totals_of("weights", "run", "bound", "note")


def exact_sum(parts: Iterable[int | None]) -> int | None:
    """None if any part is, as the SQL macro of this name gives NULL."""
    known = list(parts)
    return None if None in known else sum(filter(None, known))
