"""Models built from a Hugging Face config.json. No weights are needed."""

from graphstore.errors import ModelError, missing_extra
from graphstore.formats.fields import Field
from graphstore.formats.llm.layer_lists import UnsupportedConfigError
from graphstore.formats.llm.model import build_model
from graphstore.formats.llm.parts import Parts
from graphstore.formats.llm.settings import family_of, settings_of
from graphstore.formats.llm.wrappers import WRAPPED_PATHS, text_config_of, tower_of
from graphstore.formats.quantization.storage import compute_dtype, quantize_inputs, store_weights
from graphstore.formats.source import ReadOptions
from graphstore.formats.trace import can_trace, trace_config
from graphstore.ir.graph import Graph, Tensor


def recognises_document(document: Field) -> bool:
    # Sentence Transformers' own settings have a model type too, beside the versions of its packages.
    return "model_type" in document.object() and not isinstance(document.get("__version__").value, dict)


def read_document(config: Field, options: ReadOptions) -> Graph:
    return quantize_inputs(graph_of(config, options))


def graph_of(config: Field, options: ReadOptions) -> Graph:
    """Before its inputs are quantised. A built-in family comes first, since it is quick and needs no torch."""
    if options.trace:
        return trace_config(config, options)
    try:
        return _built_in(config, (tower_of(config) and text_config_of(config)) or config, options)
    except UnsupportedConfigError as error:
        problem = f"{error}. {missing_extra('torch', 'Tracing it')}"
        advice = "install the 'torch' extra to trace the whole"
    if can_trace():
        try:
            return trace_config(config, options)
        except ModelError as error:
            problem, advice = str(error), "--trace says why the whole cannot be traced"
    if (text_config := text_config_of(config)) is None:
        raise UnsupportedConfigError(problem)
    graph = _built_in(config, text_config, options)
    graph.assumptions.insert(0, f"only the language model of this {graph.name} model is built; {advice}")
    return graph


def _built_in(whole: Field, config: Field, options: ReadOptions) -> Graph:
    family, version = family_of(config), whole.get("transformers_version").optional_text()
    graph = Graph(whole["model_type"].text(), "llm_config", config=whole.value, metadata={"built_from": "config"})
    graph.producer = version and f"transformers {version}"
    settings, paths = settings_of(config, family), family.paths | ({} if config is whole else WRAPPED_PATHS)
    if settings.head == "pooler":
        # With no head, the encoder is the whole model and not a module of it.
        paths = {part: path.removeprefix(paths["root"] + ".") for part, path in paths.items()}
    parts = Parts(graph, settings, paths, compute_dtype(config, options.dtype))
    build_model(parts)
    if tower := tower_of(whole):
        for name, shape in tower(whole["vision_config"], settings.hidden_size).items():
            graph.add_tensor(Tensor(name, parts.dtype, shape, True, "weight", metadata={"is_tower": True}))
        graph.assumptions.append(
            "only the language model runs, so the work of the vision tower is left out, though params count its "
            "weights; give images with ingest_torch"
        )
    store_weights(graph, config, options.dtype, parts.projections)
    return graph
