"""What each server keeps back of a card's memory."""

from typing import NamedTuple

from graphstore.errors import GraphstoreError, did_you_mean
from graphstore.prediction.decoder import Memory

# What vLLM logs as outside torch on one H100, and again on each of two (vllm-project/vllm, pull request 10511).
_CONTEXT_BYTES = _COMMUNICATION_BYTES = round(1.79 * 2**30)


class Server(NamedTuple):
    name: str
    # Its default share of the memory, and which part it is a share of: "all" that the server holds, the "static"
    # part that leaves the activations out, or what is "free" for the cache once all else is loaded.
    share: float
    share_of: str

    def overhead_bytes(self, capacity: int, memory: Memory, cards: int) -> int:
        """All that neither the weights, the cache nor the activations may use."""
        fixed = _CONTEXT_BYTES + (_COMMUNICATION_BYTES if cards > 1 else 0)
        free = max(capacity - fixed - memory.weight_bytes - memory.activation_bytes, 0)
        unused = round((1 - self.share) * (free if self.share_of == "free" else capacity))
        return fixed + (max(unused - memory.activation_bytes, 0) if self.share_of == "static" else unused)

    def cache_room(self, capacity: int, memory: Memory, cards: int) -> int:
        """The bytes that are left for the cache; below 0 if the model does not load."""
        return capacity - self.overhead_bytes(capacity, memory, cards) - memory.weight_bytes - memory.activation_bytes


# By gpu_memory_utilization, mem_fraction_static and free_gpu_memory_fraction. The first is the default.
SERVERS = {
    s.name: s for s in (Server("vllm", 0.9, "all"), Server("sglang", 0.88, "static"), Server("trtllm", 0.9, "free"))
}


def server_named(name: str | None) -> Server:
    name = "vllm" if name is None else str(name).lower()
    if name not in SERVERS:
        raise GraphstoreError(f"the runtime must be {', '.join(SERVERS)}, not {name!r}.{did_you_mean(name, SERVERS)}")
    return SERVERS[name]
