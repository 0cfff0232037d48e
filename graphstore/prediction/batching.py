"""A server's times under continuous batching with chunked prefill, while a client keeps some requests in flight.

Everything is an array, so that a fit or a search works out all of its cases at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphstore.prediction.decoder import STEP_TOKENS
from graphstore.prediction.steps import ATTENTION, EXPERTS, LIGHT, LINEAR, Step
from graphstore.prediction.time_model import Array

# A new request waits for the rest of the running step, and for the one that is already scheduled.
_STEPS_AHEAD = 1.5


class Constants(NamedTuple):
    """Of a runtime on a device. Each is a number, or an array with one for each case. A fit starts from these."""

    # What the scheduler and the sampler add to each step, and for each request in it.
    step_us: Any = 500
    request_us: Any = 10
    # What a kernel takes however little it does. Attention and experts are several kernels each.
    launch_us: Any = 2.5
    attention_launch_us: Any = 10
    experts_launch_us: Any = 20
    # A step that holds a prompt is in no CUDA graph, so the host takes this long to launch each kernel.
    host_launch_us: Any = 70
    # The shares of the peak that each class reaches.
    linear_peak_share: Any = 0.7
    experts_peak_share: Any = 0.3
    attention_peak_share: Any = 0.45
    # An expert's products are small, so a type whose peak is n times that of 16 bits gains only n to this power.
    experts_gain_power: Any = 0.3
    # An expert that is split this narrow reaches half of its share of the peak, or of the bandwidth.
    experts_half_peak_width: Any = 200
    experts_half_bandwidth_width: Any = 30
    # The shares of the bandwidth.
    bandwidth_share: Any = 0.8
    experts_bandwidth_share: Any = 0.75
    attention_bandwidth_share: Any = 0.75
    # A collective's latency for each doubling of its ranks, and the share of the link that it reaches.
    hop_us: Any = 3
    link_share: Any = 0.5
    # The way of a request to the scheduler and back, and what each request in flight adds to that.
    front_end_ms: Any = 10
    front_end_request_ms: Any = 1
    # The share of the other requests whose prompts come before a new one. A benchmark's first round of ten arrives at
    # once, and waits for half of them.
    crowding: Any = 0.05
    # The share of the other requests' prompts that hold up a request's tokens.
    stall_share: Any = 0.9


class Load(NamedTuple):
    prefill: Step
    decode: Step
    prompt: Array
    generate: Array
    # The requests in flight, and those of them that the cache holds. The others wait.
    requests: Array
    running: Array
    stages: Array

    @classmethod
    def stacked(cls, loads: Sequence["Load"]) -> "Load":
        prefills, decodes, *others = zip(*loads)
        steps = (Step(*map(np.stack, zip(*each))) for each in (prefills, decodes))
        return cls._make([*steps, *map(np.stack, others)])


class Times(NamedTuple):
    first_token_ms: Array
    next_token_ms: Array


class Parts(NamedTuple):
    """Seconds of a step. The first two overlap."""

    compute: Array
    memory: Array
    link: Array
    overhead: Array
    total: Array

    @property
    def bound(self) -> str:
        """For a single case."""
        return max(self._fields[:-1], key=lambda name: float(getattr(self, name)))


def times(constants: Constants, load: Load) -> Times:
    c = constants
    # Each stage of a pipeline works on a share of the requests, and a token passes through all the stages.
    together = np.ceil(load.running / load.stages)
    decode = step_parts(c, load, together, 0).total
    # Short prompts that arrive together share a step, and a long one takes several.
    crowd = 1 + c.crowding * (together - 1)
    chunks = np.ceil(load.prompt / STEP_TOKENS)
    prompts = np.minimum(crowd, np.maximum(STEP_TOKENS / load.prompt, 1)) / chunks
    mixed = step_parts(c, load, together - 1, prompts).total
    delay = np.maximum(mixed - decode, 0) / prompts
    next_token = decode + c.stall_share * (together - 1) * delay / load.generate
    front_end = (c.front_end_ms + c.front_end_request_ms * load.running) / 1e3
    first_token = front_end + _STEPS_AHEAD * decode + mixed * crowd / prompts
    # By Little's law: each place in the cache frees once in a request's time.
    waiting = (load.requests / load.running - 1) * (first_token + load.generate * next_token)
    return Times(1e3 * (first_token + waiting), 1e3 * next_token)


def step_parts(c: Constants, load: Load, decoding: Any, prompts: Any) -> Parts:
    """A step that gives a token to each of `decoding` requests, and takes in that many prompts or part of one."""
    prefill, decode = load.prefill, load.decode
    tokens = decoding + prompts * load.prompt
    experts_share = c.experts_peak_share * decode.experts_speedup ** (c.experts_gain_power - 1)
    experts_share = experts_share / (1 + c.experts_half_peak_width * decode.experts_narrowness)
    experts_bandwidth = c.experts_bandwidth_share / (1 + c.experts_half_bandwidth_width * decode.experts_narrowness)
    classes = {
        LINEAR: (c.launch_us, c.linear_peak_share, c.bandwidth_share, 1),
        EXPERTS: (c.experts_launch_us, experts_share, experts_bandwidth, 1 - decode.unread_share**tokens),
        ATTENTION: (c.attention_launch_us, c.attention_peak_share, c.attention_bandwidth_share, 1),
        LIGHT: (c.launch_us, 1, c.bandwidth_share, 1),
    }
    compute, memory, work = np.zeros((3, *np.shape(tokens)))
    launches = decode.quantisations * c.launch_us / 1e6
    for kind, (launch_us, peak_share, bandwidth_share, read_share) in classes.items():
        at_peak = decoding * decode.compute_seconds[..., kind] + prompts * prefill.compute_seconds[..., kind]
        moved = decoding * decode.traffic_seconds[..., kind] + prompts * prefill.traffic_seconds[..., kind]
        arithmetic = at_peak / peak_share
        traffic = (moved + read_share * decode.weight_seconds[..., kind]) / bandwidth_share
        # The smooth maximum of the two.
        compute, memory, work = compute + arithmetic, memory + traffic, work + np.hypot(arithmetic, traffic)
        launches = launches + decode.launches[..., kind] * launch_us / 1e6
    sent = decoding * decode.link_seconds + prompts * prefill.link_seconds
    link = decode.hops * c.hop_us / 1e6 + sent / c.link_share
    on_device = launches + work + link
    on_host = np.where(prompts > 0, prefill.launches.sum(axis=-1) * c.host_launch_us / 1e6, 0)
    total = np.hypot(on_device, on_host) + (c.step_us + c.request_us * decoding) / 1e6
    return Parts(compute, memory, link, total - work - link, total)
