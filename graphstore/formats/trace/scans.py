"""Recurrent layers as the operators that the built-in families use.

transformers writes a scan as a loop over the tokens or their chunks, and takes another path for a single token. Its
trace would hold at one length alone. These stand-ins hold at any, for a layer that is given a state.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from graphstore.ir.graph import Graph, attributes_of
from graphstore.ops.channel_decay import CHANNEL_SCAN, KIMI_DELTA_RULE
from graphstore.ops.delta_rule import DELTA_RULE, SHORT_CONVOLUTION
from graphstore.ops.state_space import SELECTIVE_SCAN

_DELTA_CHUNK = 64


@torch.library.custom_op("graphstore::scan", mutates_args=())  # type: ignore[untyped-decorator]
def _scan(operator: str, operands: list[torch.Tensor], like: int, chunk_size: int) -> list[torch.Tensor]:
    return _result_and_state(operator, operands, like, chunk_size)


def _result_and_state(operator: str, operands: list[torch.Tensor], like: int, chunk_size: int) -> list[torch.Tensor]:
    """The result has the shape of the operand in the slot `like`. The last operand is the state."""
    return [operands[slot].new_empty(operands[slot].shape) for slot in (like, -1)]


_scan.register_fake(_result_and_state)


def _convolve(
    original: Any,
    conv1d: Any,
    x: Any,
    cache: Any,
    layer_idx: int,
    activation: Any = None,
    state_idx: int = 0,
    **more: Any,
) -> Any:
    state = None if cache is None else cache.get_conv_state(layer_idx, state_idx=state_idx)
    if state is None or more.get("dilation", 1) != 1:
        return original(conv1d, x, cache, layer_idx, activation=activation, state_idx=state_idx, **more)
    result, state = _scan(SHORT_CONVOLUTION, [x.transpose(1, 2), conv1d.weight, state], 0, 0)
    cache.layers[layer_idx].conv_states[state_idx] = state
    if conv1d.bias is not None:
        result = result + conv1d.bias
    return (result if activation is None else ACT2FN[activation](result)).transpose(1, 2)


def _advance(operator: str, module: Any, cache: Any, operands: list[Any], chunk_size: int) -> Any:
    states = cache.layers[module.layer_idx].recurrent_states
    result, states[0] = _scan(operator, [*operands, module.A_log, module.D, states[0]], 0, chunk_size)
    return result


def _mamba2(original: Any, module: Any, x: Any, b: Any, c: Any, step: Any, cache: Any, **more: Any) -> Any:
    return _advance(SELECTIVE_SCAN, module, cache, [x, b, c, softplus(step + module.dt_bias)], module.chunk_size)


def _mamba(original: Any, module: Any, x: Any, step: Any, b: Any, c: Any, gate: Any, cache: Any, **more: Any) -> Any:
    x, step, gate = (tensor.transpose(1, 2) for tensor in (x, step, gate))
    step = softplus(step if module.dt_proj.bias is None else step + module.dt_proj.bias)
    return (_advance(CHANNEL_SCAN, module, cache, [x, b, c, step], 0) * silu(gate)).transpose(1, 2)


def _delta(operator: str, original: Any, query: Any, key: Any, value: Any, g: Any, beta: Any, **more: Any) -> Any:
    operands = [tensor.flatten(2) for tensor in (query, key, value, g, beta)]
    result, state = _scan(operator, [*operands, more["initial_state"]], 2, more.get("chunk_size", _DELTA_CHUNK))
    return result.view(value.shape), state


# By the names that the functions have in each model's own module.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "mamba2_scan_forward": _mamba2,
    "mamba_scan_forward": _mamba,
    "torch_chunk_gated_delta_rule": partial(_delta, DELTA_RULE),
    "chunk_kimi_delta_attention": partial(_delta, KIMI_DELTA_RULE),
}


def _functions_in(model: Any) -> list[tuple[Any, str]]:
    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    return [(source, name) for source in sources for name in _STAND_INS if name in vars(source)]


def states_with_stand_ins(model: Any) -> set[str]:
    """By their names in a layer of the cache."""
    return {"conv_states" if _STAND_INS[name] is _convolve else "recurrent_states" for _, name in _functions_in(model)}


@contextmanager
def scans_as_operators(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for source, name in _functions_in(model):
            stack.enter_context(mock.patch.object(source, name, partial(_STAND_INS[name], getattr(source, name))))
        yield


def name_scans(graph: Graph, history: int) -> None:
    """Makes each stand-in's node the operator that it stands for."""
    for node in (node for node in graph.nodes if node.op_type == "graphstore.scan"):
        node.costed_as, chunk_size = node.attributes["operator"], node.attributes["chunk_size"]
        node.op_type, node.inputs = node.costed_as.rpartition("::")[2], (*node.inputs, history)
        node.attributes = attributes_of({"chunk_size": chunk_size} if chunk_size else {})
