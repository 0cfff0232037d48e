"""Bounds on untrusted input, each far above any real model. docs/limits.md lists them."""

from graphstore.errors import ModelError

MAX_NODES = 2_000_000
MAX_NESTING = 24
# Cards, stages, micro-batches and the like, in a recipe.
MAX_RECIPE_COUNT = 2**20
MAX_RANK = 32
MAX_DIMENSION = 2**63 - 1
# The widest integer that DuckDB, Arrow and Parquet all hold exactly.
MAX_COUNT = 10**38 - 1
MAX_EXPRESSION_CHARACTERS = 2_000
MAX_ONNX_STRUCTURE_BYTES = 2**30
MAX_JSON_BYTES = 2**28
MAX_UNZIPPED_BYTES = 2**28
MAX_XML_BYTES = 2**28
MAX_COREML_BYTES = 2**28
MAX_STABLEHLO_CHARACTERS = 2**28
MAX_OPERATION_RESULTS = 2**16
MAX_GGUF_HEADER_BYTES = 2**28
MAX_GGUF_ENTRIES = 200_000
MAX_GGUF_STRINGS = 4_000_000
MAX_CHECKPOINT_HEADER_BYTES = 100_000_000
MAX_CHECKPOINT_TENSORS = 1_000_000
MAX_LAYERS = 4_096
MAX_FOLDED_ELEMENTS = 8_192
MAX_FOLDED_BYTES = 2**28
MAX_LOOP_STEPS = 100_000

# An offload target, or a list of allowed operators.
MAX_TARGET_BYTES = 2**20
MAX_ALIGNMENT = 2**30
# Operators or buffers in a TFLite Micro plan, whose placement compares every pair.
MAX_MICRO_STEPS = 20_000

MAX_RESULTS_BYTES = 2**26
MAX_RESULT_ROWS = 200_000
MAX_RESULT_COLUMNS = 200
MAX_THREADS = 1_024
MAX_TIMING_SECONDS = 1_800

# Each node and edge of a pattern is a join.
MAX_PATTERN_CHARACTERS = 4_000
MAX_PATTERN_NODES = 16
MAX_PATTERN_EDGES = 32
MAX_PATTERN_HOPS = 32


def check_limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise ModelError(f"too many {what}: the limit is {limit:,}")
