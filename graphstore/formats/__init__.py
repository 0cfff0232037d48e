"""Files to graphs. The format comes from the content; a new format is one module and one entry here."""

import re
from importlib import import_module
from typing import NamedTuple

from graphstore.errors import ModelError, NotAModelError
from graphstore.formats.source import LFS_POINTER, ReadOptions, Source, file_name
from graphstore.ir.graph import Graph


class Format(NamedTuple):
    name: str
    suffix: str
    magic: bytes
    # It has `read(source, options)`, and is imported only when a file needs it.
    module: str


FORMATS = (
    Format("TFLite", ".tflite", rb".{4}TFL3", "tflite"),
    Format(".ort", ".ort", rb".{4}ORTM", "ort"),
    Format("GGUF", ".gguf", rb"GGUF", "llm.gguf"),
    # The length of its JSON header, then the header.
    Format("safetensors", ".safetensors", rb'.{5}\0\0\0\{\s*"', "checkpoint"),
    Format(".pt2", ".pt2", rb"PK\x03\x04", "pt2"),
    # Protobuf has no magic number, but every writer begins with the first field.
    Format("ONNX", ".onnx", rb"\x08", "onnx"),
    Format("a Core ML program", ".mlmodel", rb"\x08", "coreml"),
    Format("OpenVINO IR", ".xml", rb"[^<]{0,64}(<[?!][^>]*>\s*)*<net\s", "openvino"),
    Format(
        "StableHLO text", ".mlir", rb"(\xef\xbb\xbf)?(\s|//[^\n]*\n)*+(#loc\d* =|module [@a{]|func\.func )", "stablehlo"
    ),
    # An opening brace, after any byte-order mark, white space and the zero bytes of UTF-16.
    Format("an LLM's config.json or a JSON graph", ".json", rb"[\xef\xbb\xbf\xfe\xff\0\s]*\{", "json_document"),
)
_HEAD_BYTES = 4096

# A file with one of these endings is an error if it cannot be read, even in a folder.
MODEL_SUFFIXES = tuple(form.suffix for form in FORMATS if form.suffix not in (".json", ".xml", ".mlir"))

_PICKLE = (
    "a PyTorch checkpoint, which is a pickle and is never opened. "
    "Export the model with torch.export.save (.pt2) or torch.onnx.export, and ingest that"
)
_KERAS = 'a Keras model. Load it, and write it with model.export("model.onnx", format="onnx") or convert it to TFLite'
# For a file that no reader takes, and whose first bytes do not tell what it is.
_ADVICE_BY_SUFFIX = {
    ".keras": _KERAS,
    ".pb": "a TensorFlow SavedModel or frozen graph, by its name. Convert it to TFLite, or to ONNX with tf2onnx",
    ".pdmodel": "a PaddlePaddle model, by its name. Convert it to ONNX with paddle2onnx",
    ".engine": "a TensorRT engine, by its name. Ingest the .onnx that it was built from",
}
_SIGNATURES = (
    (re.compile(rb"\x89HDF\r\n"), _KERAS),
    (re.compile(rb"PK\x03\x04.{26}metadata\.json.*keras_version", re.DOTALL), _KERAS),
    (
        re.compile(rb".{4}ET\d\d", re.DOTALL),
        "an ExecuTorch program. Save the program that it was lowered from with torch.export.save, and ingest that .pt2",
    ),
    (re.compile(rb"\x80[\x02-\x05][\x8a\x95c}\]]"), _PICKLE),
    (re.compile(rb"PK\x03\x04.{26}[^/]{0,255}/data\.pkl", re.DOTALL), _PICKLE),
)


def read_graph(source: Source, options: ReadOptions) -> Graph:
    """Raises NotAModelError for a file that does not claim to be a model, ModelError for a bad one."""
    advice = _ADVICE_BY_SUFFIX.get(file_name(source).suffix.lower())
    try:
        with source.open() as stream:
            head = stream.read(_HEAD_BYTES)
        if error := refusal(head, source):
            raise error
        by_content = [form for form in FORMATS if re.match(form.magic, head, re.DOTALL)]
        suffix = file_name(source).suffix.lower()
        by_name = [form for form in FORMATS if form.suffix == suffix and (form in by_content or suffix != ".xml")]
        # Other protobuf formats begin as ONNX does, so among those that fit the content, the name decides.
        for form in [form for form in by_name if form in by_content] + by_content + by_name:
            return import_module(f"{__name__}.{form.module}").read(source, options)
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror or error}") from None
    except NotAModelError:
        if advice is None:
            raise
    names = ", ".join(form.name for form in FORMATS)
    raise NotAModelError(advice or f"not a model that graphstore reads. Give it {names}")


def refusal(head: bytes, source: Source) -> ModelError | None:
    kind = ModelError if file_name(source).suffix.lower() in MODEL_SUFFIXES else NotAModelError
    if not head:
        return kind("the file is empty. Download or export it again")
    if head.startswith(LFS_POINTER):
        return kind("a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository")
    return next((kind(advice) for signature, advice in _SIGNATURES if signature.match(head)), None)
