"""What a training run needs on a card beyond its live tensors."""

from graphstore.db.devices import Device
from graphstore.rewrites import Recipe

_CONTEXT_BYTES = 2**29


def training_overhead(recipe: Recipe, device: Device, footprint_bytes: int) -> int:
    """It must not fall as `footprint_bytes` grows, since `fit` searches over it."""
    return _CONTEXT_BYTES
