"""hf:// addresses, against a hub of our own on this machine."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

from tests.formats.test_checkpoints import bytes_of, file_of, files_of, tensors_of
from tests.support import dense, onnx_model, summary_of

huggingface_hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

WEIGHT = onnx.numpy_helper.from_array(np.zeros((2048, 2048), np.float32), "w")
MODEL = onnx_model("g (float[1, 2048] x) => (float[1, 2048] y) { y = MatMul(x, w) }", [WEIGHT])
GPT2 = {"config.json": json.dumps({"model_type": "gpt2"}).encode()}
GPT2_PARAMS = 124_439_808  # as published
LARGE = tensors_of("awq") | {"spare": ("U8", 2**23)}
REPOSITORIES = {
    "org/net": GPT2 | {"onnx/model.onnx": MODEL.SerializeToString(), "onnx/model_int8.onnx": b"\x08"},
    "org/llm": GPT2,
    "llm": GPT2,
    "org/awq": files_of(LARGE, shards=2),
    "org/bare": {"weights.safetensors": file_of(tensors_of("plain"))},
    "org/small": {"README.md": b"#", "small.onnx": dense(4).SerializeToString()},
    "org/choice": GPT2 | dict.fromkeys(["a.gguf", "b-00001-of-00002.gguf", "b-00002-of-00002.gguf"], b"GGUF"),
    "org/empty": {"config.json": b""},
    "org/gated": GPT2,
}
COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = self.path.partition("?")[0]
        listing = re.fullmatch(r"/api/models/(.+?)(?:/revision/(.+))?()", path)
        repository, revision, name = (listing or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path)).groups("main")
        files = REPOSITORIES.get(repository)
        if self.server.refusals and not listing:
            self.server.refusals -= 1
            return self.answer(429)
        if files is None:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if revision == "mirrored":
            return self.answer(403)
        if unquote(revision) not in ("main", "refs/pr/1", COMMIT):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            siblings = json.dumps({"sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}).encode()
            return self.answer(200, body=siblings) if self.server.gives_lists else self.answer(404)
        self.server.revisions.append(revision)
        if repository == "org/gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if (data := files.get(name)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": f'"{hash(data):x}"', "X-Repo-Commit": COMMIT}
        if not (
            asked := self.server.gives_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        ):
            return self.answer(200, headers, data)
        body = data[int(asked[1]) : int(asked[2]) + 1]
        headers["Content-Range"] = f"bytes {asked[1]}-{int(asked[1]) + len(body) - 1}/{len(data)}"
        return self.answer(206 if body else 416, headers, body)

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            if self.server.drops and len(body) > 1:
                self.server.drops -= 1
                body = body[: len(body) // 2]
            self.server.sent_bytes += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.gives_ranges = server.gives_lists = True
        server.sent_bytes = server.requests = server.refusals = server.drops = 0
        server.revisions = []
        server.handle_error = lambda *arguments: None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()


@pytest.fixture
def fetched(hub, store):
    def ingest(address):
        (outcome,) = store.ingest(address, jobs=1)
        return summary_of(store, outcome.model)

    return ingest


@pytest.mark.parametrize("gives_ranges", [True, False])
def test_weights_are_skipped_where_the_server_allows(gives_ranges, hub, fetched):
    hub.gives_ranges = gives_ranges
    assert fetched("hf://org/net/onnx/model.onnx")["params"] == 2048 * 2048
    assert (hub.sent_bytes < 2**20) == gives_ranges


@pytest.mark.parametrize("gives_lists", [True, False])
def test_only_a_checkpoints_headers_are_fetched(gives_lists, hub, fetched):
    hub.gives_lists = gives_lists
    assert fetched("hf://org/awq")["weight_bytes"] == bytes_of(LARGE)
    assert hub.sent_bytes < 2**18


@pytest.mark.parametrize(
    ("address", "name", "params"),
    [
        ("hf://org/llm", "llm", GPT2_PARAMS),
        ("hf://llm", "llm", GPT2_PARAMS),
        ("hf://llm/config.json", "llm", GPT2_PARAMS),
        ("hf://models/org/llm/", "llm", GPT2_PARAMS),
        ("hf://org/llm@refs/pr/1", "llm@refs-pr-1", GPT2_PARAMS),
        ("hf://org/llm@refs%2Fpr%2F1/config.json", "llm@refs-pr-1", GPT2_PARAMS),
        ("https://huggingface.co/org/llm", "llm", GPT2_PARAMS),
        ("https://hf.co/org/small/blob/main/small.onnx?download=true", "small", 16),
        ("https://huggingface.co/org/net/tree/main/onnx", "net", 2048 * 2048),
        ("hf://org/net", "net", 2048 * 2048),
        ("hf://org/small", "small", 16),
        ("hf://org/bare", "bare", bytes_of(tensors_of("plain")) // 2),
    ],
)
def test_addresses(address, name, params, fetched):
    found = fetched(address)
    assert (found["model"], found["params"]) == (name, params)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://org/absent", "no such repository"),
        ("hf://", "ORG/REPO"),
        ("hf://datasets/org/llm", "not a model"),
        ("hf://org/gated", "is gated"),
        ("hf://org/llm@v9", "no such revision"),
        ("hf://org/llm@mirrored", "no such revision"),
        ("hf://org/llm/absent.onnx", "no such file"),
        ("hf://org/empty", "the file is empty"),
        ("hf://org/choice", "a.gguf, b-00001-of-00002.gguf, config.json"),
    ],
)
def test_failure_has_its_true_cause(address, message, hub, run):
    assert message in run("ingest", address, "--jobs", 1, status=1).stderr


def test_rate_limit_is_waited_out(hub, fetched, run):
    hub.refusals = 2
    assert fetched("hf://org/small")["params"] == 16
    hub.refusals = 99
    assert "limits the rate" in run("ingest", "hf://org/small", "--jobs", 1, status=1).stderr


def test_dropped_connection_is_tried_again(hub, fetched, run):
    hub.drops = 3
    assert fetched("hf://org/awq")["weight_bytes"] == bytes_of(LARGE)
    hub.drops = 99
    assert "could not be reached" in run("ingest", "hf://org/small/small.onnx", "--jobs", 1, status=1).stderr


@pytest.mark.parametrize("gives_lists", [True, False])
def test_every_file_comes_from_one_commit(gives_lists, hub, fetched):
    hub.gives_lists = gives_lists
    fetched("hf://org/awq")
    # With no list, the first answer names the commit.
    assert set(hub.revisions[0 if gives_lists else 1 :]) == {COMMIT}


def test_without_ranges_no_large_file_is_downloaded(hub, fetched, run, tmp_path, monkeypatch):
    hub.gives_ranges = False
    monkeypatch.setattr("graphstore.formats.hub._MAX_UNASKED_BYTES", 2**20)
    assert fetched("hf://org/awq")["weight_bytes"] == bytes_of(LARGE)
    assert "hf download org/net onnx/model.onnx" in run("ingest", "hf://org/net", "--jobs", 1, status=1).stderr
    assert sum(path.stat().st_size for path in (tmp_path / "hf").rglob("*") if path.is_file()) < 2**16


def test_offline_only_the_cache_is_read(hub, fetched, run, monkeypatch):
    fetched("hf://org/llm")
    huggingface_hub.hf_hub_download("org/small", "small.onnx")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests = 0
    assert (fetched("hf://org/llm")["params"], fetched("hf://org/small")["params"]) == (GPT2_PARAMS, 16)
    assert "HF_HUB_OFFLINE" in run("ingest", "hf://org/awq", "--jobs", 1, status=1).stderr
    assert hub.requests == 0


def test_cached_file_is_not_fetched_again(hub, fetched):
    huggingface_hub.hf_hub_download("org/small", "small.onnx")
    hub.sent_bytes = 0
    hub.gives_lists = False
    assert (fetched("hf://org/small/small.onnx")["params"], hub.sent_bytes) == (16, 0)


@pytest.mark.network
def test_public_export(store):
    store.ingest("hf://Xenova/all-MiniLM-L6-v2", jobs=1)
    assert summary_of(store, "all-MiniLM-L6-v2")["params"] == pytest.approx(22_565_376, rel=0.0005)


@pytest.mark.network
@pytest.mark.parametrize(
    ("repository", "params"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008),
        ("gpt2", GPT2_PARAMS),
        ("google-bert/bert-base-uncased", 109_514_298),
        ("google/vit-base-patch16-224", 86_567_656),
        ("openai/whisper-tiny", 37_760_640),
        ("google/flan-t5-small", 76_961_152),
    ],
)
def test_public_checkpoint(repository, params, store):
    (outcome,) = store.ingest(f"hf://{repository}", jobs=1)
    tensors = huggingface_hub.parse_safetensors_file_metadata(repository, "model.safetensors").tensors.values()
    found = summary_of(store, outcome.model)
    assert found["params"] == params
    assert found["weight_bytes"] == sum(end - start for start, end in (tensor.data_offsets for tensor in tensors))
