"""A config's quantisation: which modules it converts, by the rule of the tool that wrote it, and to which layout."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from graphstore.formats.fields import Field
from graphstore.formats.quantization import layouts
from graphstore.formats.quantization.layouts import UNKNOWN, Layout, LayoutRule, Matrix

# A pattern is the file's own text, and must not be able to backtrack for long.
_MAX_REPEATS, _MAX_GROUPS = 3, 4
_DIGITS = re.compile(r"(\\d|\[0-9\])[+*]")
_IN_LAYERS = ("projection", "expert")
_EXEMPTING_KEYS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules", "exclude_modules", "ignore")
_CLASSES = {"Linear": (*_IN_LAYERS, "head"), "Embedding": ("embedding",)}
_LAYOUTS: dict[str, LayoutRule] = {
    "fp8": layouts.fp8, "fbgemm_fp8": layouts.fbgemm_fp8, "gptq": layouts.gptq, "awq": layouts.awq,
    "mxfp4": layouts.mxfp4, "bitsandbytes": layouts.bitsandbytes,
}  # fmt: skip
# What checkpoints, MLX and earlier releases of transformers call the start of a path, or a part of it.
_OTHER_ROOTS = {
    "model.language_model.": ("language_model.model.", "model.", ""),
    "model.": ("backbone.", "language_model.model.", "model.language_model.", ""),
    "lm_head": ("language_model.lm_head",),
}


class Entry(NamedTuple):
    """A scheme's way to name some modules."""

    text: str
    matches: Callable[[str], object]
    # How it matches, if it is a plain name and no pattern.
    kind: Literal["whole", "path", None] = None


def scheme_of(config: Field) -> Field:
    """MLX has a key of its own, and compressed-tensors had one. A multimodal config may state it for the text alone."""
    for holder in (config, config.get("text_config", {})):
        for key in ("quantization", "quantization_config", "compression_config"):
            if isinstance(holder.get(key).value, dict) and holder[key].value:
                # DeepSeek-V4 has this one beside the scheme.
                beside = {"expert_dtype": holder.value["expert_dtype"]} if holder.get("expert_dtype") else {}
                return Field(beside | holder[key].value, holder, key)
    return Field({})


def spellings_of(module: str) -> list[str]:
    found = [module]
    if root := next((root for root in _OTHER_ROOTS if module.startswith(root)), None):
        found += [other + module.removeprefix(root) for other in _OTHER_ROOTS[root]]
    return found + [name.replace(".mlp.", ".block_sparse_moe.") for name in found if ".mlp." in name]


def _expression(pattern: Field, text: str) -> re.Pattern[str] | None:
    # A run of digits in a path is short, so a few repeats of one cannot backtrack far.
    written = _DIGITS.sub("0", pattern.text().replace("(?:", "("), count=_MAX_REPEATS)
    repeats = sum(map(written.count, "*+?{"))
    if repeats > _MAX_REPEATS or written.count("(") > _MAX_GROUPS or re.search(r"\)[*+{]", written):
        raise pattern.error("is too intricate a pattern", "List the modules by name")
    try:
        return re.compile(text)
    except (re.error, OverflowError):
        return None


def _path_entry(pattern: Field) -> Entry:
    """As in transformers: it matches whole parts from the start of a module's path, or is its ending."""
    text = pattern.text()
    if re.fullmatch(r"[\w.]*\w", text):
        return Entry(text, lambda name: name.endswith(text) or name.startswith(f"{text}."), "path")
    expression = _expression(pattern, rf"(?:{text})(?:(?<=\.)|(?=\.|$))")
    return Entry(text, lambda name: name.endswith(text) or (expression and expression.match(name)))


def _substring_entry(pattern: Field) -> Entry:
    """As AutoAWQ and vLLM take it. No checkpoint has the name of a stack, so a word in that alone is no match."""
    text, as_path = pattern.text(), _path_entry(pattern)
    return Entry(text, lambda name: text in name.partition(".experts.")[0] or as_path.matches(name))


def _wildcard_entry(pattern: Field) -> Entry:
    text = pattern.text()
    if "*" not in text:
        return _path_entry(pattern)
    return Entry(text, lambda name: fnmatchcase(name, text))


def _exact_entry(pattern: Field) -> Entry:
    """As in compressed-tensors: a whole name, or an expression after `re:`."""
    text = pattern.text()
    if not text.startswith("re:"):
        return Entry(text, text.__eq__, "whole")
    expression = _expression(pattern, text.removeprefix("re:"))
    return Entry(text, lambda name: expression and expression.match(name))


def _merged(entries: list[Entry]) -> list[Entry]:
    """A config may list hundreds of plain names, which are then tried at once."""
    wholes = {entry.text for entry in entries if entry.kind == "whole"}
    endings = tuple(entry.text for entry in entries if entry.kind == "path")
    starts = tuple(f"{text}." for text in endings)
    plain = Entry("", lambda name: name in wholes or name.endswith(endings) or name.startswith(starts))
    return [plain, *(entry for entry in entries if entry.kind is None)]


class Scheme:
    """One whose layout is not known leaves the bytes unknown."""

    def __init__(self, settings: Field) -> None:
        self.settings, self.method = settings, _method_of(settings)
        readings = {"awq": _substring_entry, "modelopt": _wildcard_entry, "compressed-tensors": _exact_entry}
        entry_of = readings.get(self.method, _path_entry)
        self._exemptions = [entry_of(item) for key in _EXEMPTING_KEYS for item in settings.get(key, []).items()]
        self._matchers = _merged(self._exemptions)
        self._groups = self._compressed_groups() if self.method == "compressed-tensors" else []
        # The modules that have settings of their own.
        self._own = settings.get("quantized_layers", {}).entries()
        if self.method == "mlx":
            self._own = {name: own for name, own in settings.entries().items() if isinstance(own.value, dict | bool)}

    def _compressed_groups(self) -> list[tuple[Entry, Field]]:
        """A name comes before an expression, and that before a class."""
        targets = []
        for name, group in self.settings.get("config_groups", {}).entries().items():
            form = group.get("format", self.settings.get("format").value).value
            with_format = Field(group.value | {"format": form}, self.settings["config_groups"], name)
            targets += [(_exact_entry(target), with_format) for target in group.get("targets", ["Linear"]).items()]
        return sorted(targets, key=lambda target: (target[0].text in _CLASSES, target[0].text.startswith("re:")))

    def is_exempt(self, names: list[str]) -> bool:
        return any(entry.matches(name) for entry in self._matchers for name in names)

    def packed_layout_of(self, names: list[str], matrix: Matrix) -> Layout | None:
        """For a matrix that is known to be converted, by MLX or by compressed-tensors."""
        return self._compressed_layout(names, matrix) if self._groups else self.layout_of(names, matrix)

    def layout_of(self, names: list[str], matrix: Matrix) -> Layout | None:
        """`names` are the spellings of the matrix's module. None leaves it as it is."""
        own = next((self._own[name] for name in names if name in self._own), None)
        if self.method == "mlx":
            return self._mlx_layout(own, matrix)
        if matrix.kind == "other" or self.is_exempt(names):
            return None
        if self._groups:
            return self._compressed_layout(names, matrix)
        if not self._converts(names, matrix):
            return None
        if self.method == "modelopt":
            is_mixed = self.settings.get("quant_algo").value == "MIXED_PRECISION"
            return None if is_mixed and self._own and own is None else layouts.modelopt(own or self.settings, matrix)
        return _LAYOUTS[self.method](self.settings, matrix) if self.method in _LAYOUTS else UNKNOWN

    def _converts(self, names: list[str], matrix: Matrix) -> bool:
        if matrix.kind == "embedding":
            tables = tuple(item.text() for item in self.settings.get("modules_to_convert", []).items())
            return self.method == "fp8" and names[0].endswith(tables)
        if matrix.kind == "head":
            # A stated list takes the place of bitsandbytes' own, which has the head.
            return bool(self.settings.get("lm_head").value or self.settings.get("llm_int8_skip_modules"))
        return True

    def _mlx_layout(self, own: Field | None, matrix: Matrix) -> Layout | None:
        """Embeddings and the head are converted too. Whether a router is depends on MLX's own model."""
        if own is None:
            return UNKNOWN if matrix.kind == "other" else layouts.mlx(self.settings, matrix)
        if own.value is False:
            return None
        return layouts.mlx(self.settings if own.value is True else own, matrix)

    def _compressed_layout(self, names: list[str], matrix: Matrix) -> Layout | None:
        for target, group in self._groups:
            is_named = target.text in names if target.kind else any(map(target.matches, names))
            if is_named or matrix.kind in _CLASSES.get(target.text, ()):
                sparsity = self.settings.get("sparsity_config", {}).get("format", "dense").text()
                return layouts.compressed_tensors(group, matrix) if sparsity == "dense" else UNKNOWN
        return None

    def idle_entries(self, modules: Iterable[str]) -> list[str]:
        """Those that name none of these modules."""
        names = set(modules)
        entries = [*self._exemptions, *(target for target, _ in self._groups if target.text not in _CLASSES)]
        idle = [entry.text for entry in entries if entry.text not in names and not any(map(entry.matches, names))]
        idle += [name for name in self._own if name not in names]
        # Every expert of a stack goes by the first, and a model with no head has nothing to exempt.
        return [text for text in idle if not re.search(r"\.experts\.[1-9]\d*\.|^lm_head$", text)]

    def cache_type(self) -> Field | None:
        """In compressed-tensors' words. Some tools name only how the scales are found, and mean 8-bit floats."""
        stated = self.settings.get("kv_cache_scheme").value or self.settings.get("kv_cache_quant_algo").value
        if not stated:
            return None
        if isinstance(stated, dict):
            return Field({"type": "float"} | stated, self.settings, "kv_cache_scheme")
        text = str(stated).upper()
        return Field({"type": "int" if text == "INT8" else "float", "num_bits": 4 if text == "NVFP4" else 8})


def _method_of(settings: Field) -> str:
    method = settings.get("quant_method", "").text().lower().replace("compressed_tensors", "compressed-tensors")
    if method.startswith("modelopt") or (not method and settings.get("quant_algo")):
        return "modelopt"
    if method:
        return method
    if settings.get("config_groups"):
        return "compressed-tensors"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "mlx" if {"bits", "group_size"} <= settings.object().keys() else ""
