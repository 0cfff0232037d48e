"""Exports a transformers model, with its cache as inputs and outputs and its attention as one operator."""

import gc
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from torch._export.utils import _compiling_state_context
from torch.fx.experimental import _config as symbolic_config

from graphstore.errors import ModelError
from graphstore.formats.fields import Field
from graphstore.formats.llm.model import length_condition
from graphstore.formats.pt2.live import export_graph, one_line_errors
from graphstore.formats.pt2.symbols import AxisNames
from graphstore.formats.quantization.storage import compute_dtype, store_weights
from graphstore.formats.trace import annotations
from graphstore.formats.trace.cache import (
    KEYWORDS,
    PastCache,
    cache_keyword,
    cached_in,
    follows_past,
    group_sizes,
    holds_at_first_step,
    is_compressed,
    is_only_attention,
    name_of,
    tensors_in,
)
from graphstore.formats.trace.inputs import Input, Inputs, parameters_of, usual_inputs
from graphstore.formats.trace.model import build_model, setting
from graphstore.formats.trace.progress import LOG, check_length, layer_reports
from graphstore.formats.trace.repeats import one_of_each_kind
from graphstore.formats.trace.scans import name_scans, scans_as_operators, states_with_stand_ins
from graphstore.formats.trace.stand_ins import comparisons_with_one, traceable
from graphstore.formats.trace.unfolding import NotRepeatableError, unfold
from graphstore.ir.dims import size_of, symbols_in
from graphstore.ir.graph import Condition, Graph, Tensor

# Above 1, which torch treats apart, and unlike the usual sizes of other axes.
_EXAMPLE_SIZES = {"batch": 3, "seq": 16, "encoder_seq": 16, "past": 7}
_LONG_SEQUENCE = 256
# A length at which a compressed cache shows how many positions make a group.
_MANY_GROUPS = 3 * 2**10


def graph_of_config(config: Field, asked_dtype: str | None, dims: Mapping[str, int], is_static: bool) -> Graph:
    LOG.info("Tracing %s with transformers", config["model_type"].text())
    dtype = compute_dtype(config, asked_dtype)
    assumptions: list[str] = []
    try:
        with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
            model = build_model(config, dtype, assumptions)
            with layer_reports(model):
                graph = _first_that_exports(model, dims, is_static)
    finally:
        gc.collect()  # a task runs with the collector off, and an export leaves many cycles
    store_weights(graph, config, asked_dtype, annotations.projections_in(graph))
    graph.name, graph.format, graph.config = config["model_type"].text(), "llm_config", config.value
    graph.producer = f"transformers {transformers.__version__}, {graph.producer}"
    graph.assumptions += assumptions
    return graph


def _first_that_exports(model: Any, dims: Mapping[str, int], is_static: bool) -> Graph:
    past, failure = dims.get("past", 0), None
    choices = usual_inputs(model)
    if dims.get("seq", 0) > _LONG_SEQUENCE and (is_static or "recurrent_states" not in states_with_stand_ins(model)):
        check_length(lambda: _call(model, choices[-1], {"seq": dims["seq"]}, {}))
    # A step after the first reads no new image.
    for inputs in choices[-1:] if past else choices:
        for is_free in (False,) if is_static else (True, False):
            try:
                graph = _graph_at(model, inputs, dims, is_free)
            except ModelError as error:
                failure = error
                continue
            if {"input_ids", "pixel_values"} <= inputs.tensors.keys() and "past" in graph.dim_aliases:
                graph.conditions.append(_traced_for("past == 0"))
                is_within = setting(model.config, "image_token_id", "image_token_index") is not None
                tokens = "among" if is_within else "not among"
                graph.assumptions.append(f"each sequence has one image, whose tokens are {tokens} those of --dim seq")
            elif len(choices) > 1 and past:
                graph.conditions.append(_traced_for("past > 0"))
            return graph
    assert failure is not None
    if past or "use_cache" not in parameters_of(model):
        raise failure
    try:
        graph = _graph_at(model, choices[-1], dims, not is_static, uses_cache=False)
    except ModelError:
        raise failure from failure.__cause__
    _add_unknown_cache(graph, f"traced with use_cache=False, so its cache is unknown. With one, {failure}")
    return graph


def _add_unknown_cache(graph: Graph, why: str) -> None:
    """The model has a cache all the same, so its bytes are unknown and not 0."""
    graph.add_tensor(Tensor("kv_cache", None, (None,) * 4, is_stored=True, declared_role="buffer"))
    graph.assumptions.append(why)


def _traced_for(expression: str) -> Condition:
    return Condition(expression, f"its trace holds only where {expression}")


def _graph_at(model: Any, inputs: Inputs, dims: Mapping[str, int], is_free: bool, uses_cache: bool = True) -> Graph:
    """With `is_free`, the sizes are only examples, and torch keeps each dimension free if it can."""
    wanted = _EXAMPLE_SIZES | {"batch": 1, "past": 0} | inputs.defaults
    wanted |= {"encoder_seq": dims["seq"]} if "seq" in dims else {}
    wanted |= dims
    sizes = wanted | {name: size for name, size in _EXAMPLE_SIZES.items() if is_free and wanted[name] < 2}
    keyword, options = cache_keyword(model), _options_for(model, inputs, sizes, uses_cache)

    cache = None
    cached: list[Input] = []
    conditions: list[Condition] = []
    if keyword and uses_cache and (is_free or wanted["past"]):
        try:
            cache, cached, conditions = _past_for(model, keyword, inputs, options, wanted["past"], is_free)
        except ModelError:
            if wanted["past"]:
                raise
    if cache is None:
        conditions = [_traced_for("past == 0")]

    def example(tensor: Input) -> tuple[Any, dict[int, Any] | None]:
        free = {axis: torch.export.Dim.AUTO for axis, dim in enumerate(tensor.axes) if isinstance(dim, str) and is_free}
        return _meta_tensor(tensor, sizes), free or None

    keywords, dynamic = dict(options), dict.fromkeys(options)
    for name, tensor in inputs.tensors.items():
        keywords[name], dynamic[name] = example(tensor)
    if cache:
        keywords[keyword], dynamic[keyword] = map(list, zip(*map(example, cached)))  # type: ignore[index]
    described = inputs.tensors | {f"{keyword}_{place}": tensor for place, tensor in enumerate(cached)}
    names = {name: [a if isinstance(a, str) else None for a in tensor.axes] for name, tensor in described.items()}
    past = None if is_free else wanted["past"]
    with comparisons_with_one(has_scans=cache is not None and cache.has_history) as compared:
        graph = _export(model, (), keywords, dynamic if is_free else None, cache, past, names)
    # torch's operators ask whether an axis is 1 only to choose strides, but a model may take another path then.
    kept = {name for name, size in sizes.items() if size in compared}
    graph.conditions = [
        c for c in graph.conditions if not _excludes_only_one(c.expression) or kept & set(symbols_in(c.expression))
    ]

    _name_dimensions(graph, list(described.values()), inputs.defaults, sizes, conditions)
    is_decoder = model.can_generate() and getattr(model.config, "is_decoder", True)
    if keyword and uses_cache and is_decoder and "past" not in graph.dim_aliases:
        _add_unknown_cache(graph, "the model does not return its cache, so that is unknown and past is taken as 0")
    _add_advice(graph, model, inputs)
    return graph


def _options_for(model: Any, inputs: Inputs, sizes: Mapping[str, int], uses_cache: bool) -> dict[str, Any]:
    options = {"use_cache": uses_cache} if cache_keyword(model) and "use_cache" in parameters_of(model) else {}
    is_resized = any(sizes[side] != inputs.defaults[side] for side in ("height", "width") if side in inputs.defaults)
    if is_resized and "interpolate_pos_encoding" in parameters_of(model):
        options["interpolate_pos_encoding"] = True
    return options


def _add_advice(graph: Graph, model: Any, inputs: Inputs) -> None:
    """Sizes at which the graph can be costed, though nobody would run it so."""
    if limit := setting(model.config.get_text_config(decoder=True), "max_position_embeddings", "max_target_positions"):
        length = "past + seq" if "past" in graph.dim_aliases else "seq"
        if "seq" in graph.dim_aliases and "seq" not in inputs.defaults and isinstance(limit, int) and limit > 0:
            graph.conditions.append(length_condition(length, limit))
    if "decoder_input_ids" in inputs.tensors:
        message = "the encoder runs again in this step, though a generator runs it only once, at --dim past=0"
        graph.conditions.append(Condition("past == 0", message, is_required=False))


def _excludes_only_one(expression: str) -> bool:
    """Such as `128*seq != 128`, `past + seq > 1` or `(seq + 3)//4 != 1`."""
    if expression.endswith(" != 1"):
        return True
    lengths = (1, 2, 3, 1000, 2**20 + 1)
    holds = [size_of(expression, dict.fromkeys(_EXAMPLE_SIZES, length) | {"past": 0}) for length in lengths]
    return holds[0] == 0 and all(holds[1:])


def _meta_tensor(tensor: Input, sizes: Mapping[str, int]) -> Any:
    return torch.empty([size_of(axis, sizes) for axis in tensor.axes], dtype=tensor.dtype, device="meta")


def _call(model: Any, inputs: Inputs, dims: dict[str, int], options: dict[str, Any]) -> Mapping[str, Any]:
    sizes = _EXAMPLE_SIZES | inputs.defaults | dims
    tensors = {name: _meta_tensor(tensor, sizes) for name, tensor in inputs.tensors.items()}
    failure = f"{type(model).__name__} cannot run on the meta device"
    repeats = one_of_each_kind(model, is_exported=False)
    with one_line_errors(failure), traceable(model), _compiling_state_context(), torch.no_grad(), repeats:
        return _as_mapping(model(**tensors, **options))


def _past_for(
    model: Any, keyword: str, inputs: Inputs, options: dict[str, Any], past: int, is_free: bool
) -> tuple[PastCache | None, list[Input], list[Condition]]:
    """The cache that the model is to take, its tensors, and where that holds. A short call shows what it keeps."""

    def cache_after(length: int) -> Any:
        return _call(model, inputs, {"seq": length}, options).get(keyword)

    example, conditions = cache_after(_EXAMPLE_SIZES["past"]), []
    holds_at_first = holds_at_first_step(example, states_with_stand_ins(model) if is_free else ())
    if not cached_in(example) or not (past or holds_at_first):
        return None, [], []
    if not (is_any_length := follows_past(example, keyword)):
        example, conditions = cache_after(past), [_traced_for(f"past == {past}")]
    elif not holds_at_first:
        conditions = [_traced_for("past > 0")]
    groups = group_sizes(cache_after(_MANY_GROUPS), _MANY_GROUPS) if is_any_length and is_compressed(example) else {}
    has_history = is_free and holds_at_first and not is_only_attention(example)
    cache = PastCache(example, has_history, groups)
    return cache, cache.inputs(_EXAMPLE_SIZES["batch"], is_any_length), conditions


def _name_dimensions(
    graph: Graph, described: list[Input], defaults: dict[str, int], sizes: dict[str, int], conditions: list[Condition]
) -> None:
    """An input keeps a dimension's name also where the trace fixed it; a condition then says so."""
    for tensor_id, tensor in zip(graph.inputs, described, strict=True):
        graph.tensors[tensor_id].declared_shape = tensor.axes
    names = [name for tensor in described for axis in tensor.axes if isinstance(axis, str) for name in symbols_in(axis)]
    has_cache = any(graph.tensors[tensor_id].declared_role == "cache" for tensor_id in graph.outputs)
    standards = {"encoder_seq": "seq", "frames": None}
    graph.dim_aliases |= {name: standards.get(name, name) for name in ([*names, "past"] if has_cache else names)}
    expressions = [condition.expression for condition in graph.conditions]
    graph.conditions = [*map(_traced_for, expressions), *(conditions if has_cache else [])]
    fixed = {name: sizes[name] for name in ("seq", "encoder_seq") if f"{name} == {sizes[name]}" in expressions}
    graph.example_dims |= fixed | defaults


def graph_of_call(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], dynamic_shapes: Any) -> Graph:
    """For a model and inputs of the user's own, among which may be a cache object."""
    keyword, cache, past = cache_keyword(model), None, None
    spelling = next((name for name in KEYWORDS if name in keywords), "")
    if keyword and cached_in(given := keywords.pop(spelling, None)):
        cache = PastCache(given)
        keywords[keyword] = list(cache.tensors.values())
        past = given.get_seq_length() if is_only_attention(given) else None
        if isinstance(dynamic_shapes, dict):
            dynamic_shapes = dict(dynamic_shapes)
            dynamic_shapes[keyword] = dynamic_shapes.pop(spelling, None) or [None] * len(cache.tensors)
    return _export(model, arguments, keywords, dynamic_shapes, cache, past, None)


def _with_repeats(model: Any, export: Callable[[], Graph]) -> Graph:
    with one_of_each_kind(model, is_exported=True):
        graph = export()
    try:
        unfold(graph)
    except NotRepeatableError as error:
        LOG.info("Tracing every layer of %s, since %s", model.config.model_type, error)
        return export()
    return graph


def _as_mapping(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    return {f"output_{place}": item for place, item in enumerate(output if isinstance(output, tuple) else [output])}


def _export(
    model: Any,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    dynamic_shapes: Any,
    cache: PastCache | None,
    past: int | None,
    axis_names: AxisNames | None,
) -> Graph:
    """Hooks turn the cache into tensors and back. A wrapping module would change every weight's name."""
    keyword = cache_keyword(model) or ""
    is_cache_by_name: dict[str, bool] = {}

    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Said at once, since each layer would otherwise reason about symbols of its own.
        firsts: dict[str, Any] = {}
        tensors = kwargs | {f"{keyword}_{place}": tensor for place, tensor in enumerate(kwargs.get(keyword) or ())}
        for name, axes in (axis_names or {}).items():
            for axis, size in zip(axes, tensors[name].shape):
                if axis:
                    torch._check(size == firsts.setdefault(axis, size))
        return args, kwargs | ({keyword: cache.holding(kwargs[keyword], past)} if cache else {})

    def after(module: Any, args: Any, output: Any) -> Any:
        results: dict[str, tuple[Any, bool]] = {}
        for key, value in _as_mapping(output).items():
            if key == keyword or isinstance(value, transformers.Cache):
                results |= {name_of(path, "present"): (tensor, True) for path, tensor in cached_in(value).items()}
            else:
                results |= {".".join(map(str, path)): (tensor, False) for path, tensor in tensors_in(value, (key,))}
        is_cache_by_name.update({name: is_cache for name, (_, is_cache) in results.items()})
        return tuple(tensor for tensor, _ in results.values())

    export = partial(export_graph, model, arguments, keywords, dynamic_shapes, axis_names)
    with (
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(after),
        traceable(model),
        scans_as_operators(model) if cache and cache.has_history else nullcontext(),
        symbolic_config.patch(backed_size_oblivious=axis_names is not None),
    ):
        # A module of the user's own may have been changed in ways that do not show.
        graph = export() if axis_names is None else _with_repeats(model, export)

    by_name = {graph.tensors[tensor_id].name: graph.tensors[tensor_id] for tensor_id in graph.inputs}
    for place, path in enumerate(cache.tensors if cache else ()):
        tensor = by_name[f"{keyword}_{place}"]
        tensor.name, tensor.declared_role = name_of(path, "past_key_values"), "cache"
    if cache and cache.has_history:
        graph.tensors[graph.inputs[-1]].name = "history"
        name_scans(graph, graph.inputs[-1])
    for tensor_id, (name, is_cache) in zip(graph.outputs, is_cache_by_name.items()):
        tensor = graph.tensors[tensor_id]
        if tensor_id not in graph.inputs and not tensor.is_stored:
            tensor.name, tensor.declared_role = name, "cache" if is_cache else tensor.declared_role
    annotations.describe_attention(graph, model)
    annotations.describe_experts(graph, model)
    annotations.describe_omissions(graph, model)
    return graph
