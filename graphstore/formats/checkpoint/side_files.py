"""What a folder says of its model beside config.json: a quantiser's settings, and Sentence Transformers' modules."""

import posixpath
from typing import Any

from graphstore.formats.checkpoint.files import NotDownloadedError, read_checkpoint, read_json
from graphstore.formats.fields import Field
from graphstore.formats.quantization.schemes import scheme_of
from graphstore.formats.source import CONFIG, Source

MODULES = "modules.json"
_WEIGHTS = "model.safetensors"
# Pooling joins one vector for each of these that is set.
_POOLING_MODE = "pooling_mode"


def with_quantization(source: Source, config: Field) -> Field:
    """ModelOpt, AutoGPTQ and AutoAWQ may state theirs in a file of their own."""
    if scheme_of(config).value:
        return config
    if file := source.beside("hf_quant_config.json"):
        stated = read_json(file)
        scheme = {"quant_method": "modelopt"} | stated.get("quantization", stated.value).object()
    elif file := source.beside("quantize_config.json"):
        scheme = {"quant_method": "gptq"} | read_json(file).object()
    elif (file := source.beside("quant_config.json")) and (stated := read_json(file)).get("w_bit"):
        scheme = stated.value | {"quant_method": "awq", "bits": stated["w_bit"].value}
        scheme["group_size"] = stated.get("q_group_size").value
    else:
        return config
    return Field(config.object() | {"quantization_config": scheme})


def module_folders(source: Source) -> list[str]:
    """The folders below this file's that hold further modules of its model."""
    return [path for module in _modules(source) if (path := module.get("path", "").text())]


def _modules(source: Source) -> list[Field]:
    file = source.beside(MODULES)
    # Other tools have files of this name.
    listed = read_json(file) if file else Field(None)
    return listed.items() if isinstance(listed.value, list) else []


def sentence_modules(source: Source) -> list[dict[str, Any]]:
    """Those that follow the transformer, as `formats.sentence` takes them."""
    described = []
    for module in _modules(source):
        kind, path = module["type"].text().rpartition(".")[2], module.get("path", "").text()
        if not path and kind.endswith("Transformer"):
            continue
        own: dict[str, Any] = {"kind": kind, "path": path or kind}
        file = source.beside(posixpath.join(path, CONFIG)) if path else None
        if kind in ("Pooling", "Dense") and file is None:
            own["kind"] = "absent"
        elif kind == "Pooling" and file:
            own["modes"] = _pooling_modes(read_json(file))
        elif kind == "Dense" and file:
            own |= _dense(file)
        described.append(own)
    return described


def _pooling_modes(settings: Field) -> list[str]:
    """One key names them, or in earlier releases each has a flag."""
    if stated := settings.get(_POOLING_MODE):
        return [stated.value] if isinstance(stated.value, str) else [mode.text() for mode in stated.items()]
    flags = [key for key, value in settings.object().items() if key.startswith(_POOLING_MODE) and value is True]
    return [flag.removeprefix(f"{_POOLING_MODE}_") for flag in flags] or ["mean"]


def _dense(file: Source) -> dict[str, Any]:
    settings = read_json(file)
    try:
        saved = read_checkpoint(file, [_WEIGHTS]).tensors.get("linear.weight")
    except NotDownloadedError:
        saved = None
    return {
        "shape": [settings[key].integer(1) for key in ("out_features", "in_features")],
        "has_bias": settings.get("bias", True).flag(),
        "activation": settings.get("activation_function", "Tanh").text().rpartition(".")[2],
        "dtype": saved.dtype if saved else "float32",
    }
