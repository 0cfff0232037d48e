"""The fusions that runtimes make, as one table. `derive --fuse` and profiles read it."""

from functools import cache

# What an operator is to a fuser, by its `op` or else its `family`. Any other runs alone.
KINDS = {
    "product": "matmul",
    "convolution": "convolution",
    "lookup": "Gather",
    "softmax": "Softmax LogSoftmax",
    "norm": "normalization",
    "reduction": "ReduceMean ReduceSum ReduceMax ReduceL2 ReduceSumSquare Variance",
    "map": "elementwise activation Cast BatchNormalization DequantizeLinear",
    "quantize": "QuantizeLinear",
    "transpose": "Transpose",
    "pad": "Pad",
    "layout": "Reshape Flatten Squeeze Unsqueeze Identity Dropout Slice Split Concat Expand Tile",
}
_BETWEEN = "map|quantize|transpose|pad|layout*"

# In order of precedence. A step offers kinds with `|`; `*` repeats it any number of times, `+` at least once.
PATTERNS = {
    "attention": f"product {_BETWEEN} softmax {_BETWEEN} product",
    "normalisation": "reduction map|reduction* map",
    "convolution epilogue": "convolution map|quantize+",
    "product epilogue": "product map|quantize+",
    "lookup epilogue": "lookup map|quantize+",
    "norm epilogue": "norm map|quantize+",
    "residual norm": "map norm",
    "transposed product": "transpose product",
    "padded convolution": "pad convolution",
    "element-wise": "map map|quantize+",
    "rearrangement": "map|transpose|pad|layout map|transpose|pad|layout|norm",
}

KIND_OF_LABEL = {label: kind for kind, labels in KINDS.items() for label in labels.split()}
EPILOGUES = tuple(name for name in PATTERNS if name.endswith("epilogue"))


@cache
def kind_of(op: str, family: str) -> str | None:
    return KIND_OF_LABEL.get(op) or KIND_OF_LABEL.get(family)


@cache
def steps_of(pattern: str) -> list[frozenset[str]]:
    """The kinds that each step takes."""
    return [frozenset(step.rstrip("*+").split("|")) for step in PATTERNS[pattern].split()]
