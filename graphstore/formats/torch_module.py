"""A torch module that the user hands over. One from transformers is traced with its cache, and any other exported."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from graphstore.errors import GraphstoreError
from graphstore.formats.pt2.live import export_graph
from graphstore.ir.graph import Graph


def graph_of_module(module: Any, inputs: Any, keywords: Mapping[str, Any] | None, dynamic_shapes: Any) -> Graph:
    if not find_spec("torch"):
        raise GraphstoreError("ingest_torch needs torch. Install it with: pip install torch")
    modeling = sys.modules.get("transformers.modeling_utils")
    is_transformers = modeling is not None and isinstance(module, modeling.PreTrainedModel)
    if isinstance(inputs, Mapping) and not keywords and is_transformers:
        inputs, keywords = None, inputs  # what a tokenizer or a processor returns
    arguments = tuple(inputs) if isinstance(inputs, tuple | list) else () if inputs is None else (inputs,)
    if not is_transformers:
        return export_graph(module, arguments, keywords or {}, dynamic_shapes)
    from graphstore.formats.trace.export import graph_of_call

    return graph_of_call(module, arguments, dict(keywords or {}), dynamic_shapes)
