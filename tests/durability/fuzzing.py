"""Seeded damage to documents, bytes and text, and a trial of each result under a cap on memory and time.

GRAPHSTORE_FUZZ_ROUNDS is the number of inputs for each seed. With -s, each trial says how many it made.
"""

import copy
import json
import os
import random
import resource
import signal
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

from graphstore import GraphstoreError
from tests.support import sweep_size

ROUNDS = int(os.environ.get("GRAPHSTORE_FUZZ_ROUNDS", sweep_size(12, 36)))
ODD_VALUES = [None, True, 0, 1, -1, 3, 2**31, 2**70, 0.5, float("nan"), "", "a", "\ud800", [], [0], [[]], {}, {"a": 1}]
_ODD_TEXT = ["", " ", "\0", "\n", "'", '"', "\\", "%", "é", "²", "\udc80", "0", "-1", "9" * 30, "9" * 5000, "(" * 300]
_CAP_BYTES, _CAP_SECONDS = 2**30, 10


class Hang(BaseException):
    """No handler in the product catches it."""


def _hang(*_):
    raise Hang


@contextmanager
def _capped():
    """The memory cap is above what the process holds already, which only Linux tells."""
    limits, status = resource.getrlimit(resource.RLIMIT_DATA), Path("/proc/self/statm")
    if status.exists():
        held = int(status.read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (held + _CAP_BYTES, limits[1]))
    handler = signal.signal(signal.SIGPROF, _hang)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def try_each(inputs, use):
    """Each input gives a result or one of our own errors. Anything else is reported, once for each place."""
    faults, tried, accepted = {}, 0, 0
    with _capped():
        for given in inputs:
            tried += 1
            signal.setitimer(signal.ITIMER_PROF, _CAP_SECONDS)
            try:
                use(given)
                accepted += 1
            except GraphstoreError:
                pass
            except (Exception, Hang) as error:
                place = tuple(traceback.extract_tb(error.__traceback__)[-1])[:2]
                faults.setdefault(place, f"input {tried}: {given!r:.300}\n{traceback.format_exc(-3)}")
    print(f"\n{tried} inputs, {accepted} accepted")
    if faults:
        pytest.fail("\n".join(faults.values()).encode(errors="replace").decode(), pytrace=False)


def places_in(document):
    places = [(document, key) for key in (document if isinstance(document, dict) else range(len(document)))]
    for holder, key in places:
        if isinstance(inner := holder[key], dict | list):
            places += [(inner, k) for k in (inner if isinstance(inner, dict) else range(len(inner)))]
    return places


def json_mutants(document, seed, rounds=ROUNDS):
    rng, places = random.Random(seed), places_in(document := copy.deepcopy(document))
    for _ in range(rounds):
        changed = [(holder, key, holder[key]) for holder, key in rng.sample(places, rng.randint(1, 2))]
        others = [holder[key] for holder, key in rng.sample(places, min(6, len(places)))]
        # A value of the same type gets past the first checks.
        choices = [ODD_VALUES + others + [v for v in others if type(v) is type(old)] * 6 for _, _, old in changed]
        for (holder, key, _), value in zip(changed, [copy.deepcopy(rng.choice(values)) for values in choices]):
            holder[key] = value
            if isinstance(holder, dict) and rng.random() < 0.15:
                del holder[key]
        yield json.dumps(document).encode()
        for holder, key, value in changed:
            holder[key] = value


def byte_mutants(data, seed, span=None, rounds=ROUNDS):
    rng, span = random.Random(seed), span or range(len(data))
    for _ in range(rounds):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.choice(span)] = rng.choice([0, 1, 2, 9, 127, 255, rng.randrange(256)])
        yield bytes(damaged[: rng.choice([None] * 9 + [rng.choice(span)])])


def text_mutants(examples, rounds=ROUNDS):
    """`examples` have a `~` wherever they may be cut. Their pieces are swapped, repeated, dropped and made odd."""
    rng, examples = random.Random(examples[0]), [example.split("~") for example in examples]
    known = [piece for example in examples for piece in example]
    for _ in range(rounds):
        pieces = list(rng.choice(examples))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(pieces) + 1)
            span = slice(start, start + rng.choice([0, 1, 1, 4]))
            pieces[span] = rng.choice([[], [rng.choice(_ODD_TEXT)], pieces[span] * 40, *[[rng.choice(known)]] * 4])
        yield "".join(pieces)
