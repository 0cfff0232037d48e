"""Input past a limit is refused by the real command, under a memory cap."""

import json
import resource
import struct
import subprocess
import zipfile

import pytest

from graphstore import limits
from tests.support import COMMAND

CAP_BYTES = 2 * 2**30


def zip_bomb(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("m/models/model.json", b" " * (limits.MAX_UNZIPPED_BYTES + 1))


def two_gibibytes(start):
    def write(path):
        with open(path, "wb") as file:
            file.write(start)
            file.truncate(2**31)

    return write


def own_json(path, shape):
    tensors = [{"name": "x", "shape": shape}]
    path.write_text(json.dumps({"graphstore_graph": 1, "nodes": [], "tensors": tensors, "inputs": [0], "outputs": []}))


def gguf(counts, rest=b""):
    return lambda path: path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, *counts) + rest)


MANY_NODES = '{"graphstore_graph": 1, "nodes": [%s {}]}'
CASES = {
    "unzipped": (zip_bomb, "once unzipped"),
    "json size": (two_gibibytes(b'{"model_type": "llama"'), "bytes of JSON"),
    "openvino": (two_gibibytes(b'<net name="a" version="11">'), "bytes of XML"),
    "stablehlo": (two_gibibytes(b"module @a {\n"), "characters of StableHLO"),
    "json depth": (lambda path: path.write_text('{"model_type": "llama", "a": ' + "[" * 10**5), "nested too deeply"),
    "layers": (lambda path: path.write_text('{"model_type": "gpt2", "n_layer": 1000000000}'), "too many layers"),
    "rank": (lambda path: own_json(path, [1] * (limits.MAX_RANK + 1)), "too many axes"),
    "nodes": (lambda path: path.write_bytes(b"\x08\x09\x3a\x80\x80\x80\x02" + b"\x0a\x00" * 2**21), "too many nodes"),
    "json nodes": (lambda path: path.write_text(MANY_NODES % ('{"op_type": "Relu"},' * 2**21)), "too many nodes"),
    "gguf tensors": (gguf((2**60, 0)), "too many tensors"),
    "gguf text": (gguf((0, 1), struct.pack("<Q", 2**50)), "bytes in a GGUF header"),
    "gguf array": (gguf((0, 1), struct.pack("<QIIQ", 0, 9, 8, 2**50)), "too many strings"),
}


@pytest.mark.parametrize("case", CASES)
def test_refused(case, store, tmp_path):
    make, message = CASES[case]
    make(tmp_path / "model.bin")
    result = subprocess.run(
        [*COMMAND, "ingest", tmp_path / "model.bin", "--db", store.path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
