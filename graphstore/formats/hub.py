"""Files on the Hugging Face hub. Only the ranges that are read are fetched, unless the hub's own cache has the file."""

import io
import posixpath
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, hf_raise_for_status, http_stream_backoff

from graphstore.errors import ModelError, some_names
from graphstore.formats import MODEL_SUFFIXES
from graphstore.formats.checkpoint.files import checkpoints_among, files_of_config
from graphstore.formats.fields import parse_json
from graphstore.formats.hub_address import Address, parse_address
from graphstore.formats.source import CONFIG, SPLIT_PART

# Each request is a round trip, so it fetches more than a tensor's description needs.
_BLOCK_BYTES = 2**16
_LARGEST_BLOCK_BYTES = 2**23
# A config or an index up to this size goes into the cache.
_MAX_CACHED_BYTES = 2**24
_RETRIED_STATUSES = (429, 500, 502, 503, 504)
_MAX_RETRIES = 4
_FIRST_WAIT_SECONDS = 0.1
# From a server that gives no ranges: the most that is fetched of a file, and the files whose beginning is enough.
_MAX_UNASKED_BYTES = 2**26
_HEADER_FIRST = (".safetensors", ".gguf")
_COMMIT = re.compile("[0-9a-f]{40}")
_MAX_CHOICES_SHOWN = 20
# What is looked for where a repository's files cannot be listed.
_USUAL_FILES = (CONFIG, "model.safetensors", "model.safetensors.index.json")
_NAME_A_FILE = "Name one: hf://ORG/REPO/FILE"
_NO_REVISION = "the repository has no such revision. Give a branch, a tag or a commit after the @"

_T = TypeVar("_T")


class _NoRepositoryError(ModelError):
    pass


class _UnreachableError(ModelError):
    pass


class _DroppedError(_UnreachableError):
    """Worth another try at once."""


def hub_source(location: str) -> "HubFile":
    address = parse_address(location)
    try:
        return _resolved(address)
    except (_NoRepositoryError, FileNotFoundError) as error:
        # hf://gpt2/config.json is a file of a repository that has no organisation.
        name, _, rest = address.repository.partition("/")
        if (path := posixpath.join(rest, address.path).strip("/")).endswith((".json", *MODEL_SUFFIXES)):
            with suppress(ModelError, FileNotFoundError):
                return _resolved(Address(name, address.revision, path))
        raise ModelError(error.strerror if isinstance(error, OSError) else str(error)) from None


def _resolved(address: Address) -> "HubFile":
    repository = _Repository(address.repository, address.revision)
    # Listed first, since that pins the commit.
    path, listed = address.path, repository.files or ()
    if not path.lower().endswith((".json", *MODEL_SUFFIXES)):
        folder = posixpath.join(path, "")
        if names := [name.removeprefix(folder) for name in listed if name.startswith(folder)]:
            path = folder + _model_among(names, address)
    file = HubFile(repository, path or CONFIG)
    try:
        file.open().close()
    except (_NoRepositoryError, FileNotFoundError):
        # A mirror may give no cause, but its lists of files tell it.
        if repository.files and file.path not in repository.files:
            raise FileNotFoundError(0, f"the repository has no such file. {_NAME_A_FILE}") from None
        if address.revision and not repository.files and _Repository(address.repository, None).files:
            raise ModelError(_NO_REVISION) from None
        raise
    return file


def _model_among(names: list[str], address: Address) -> str:
    top = [name for name in names if "/" not in name]
    if CONFIG in top and (files_of_config(top) or any(name.startswith("pytorch_model") for name in top)):
        return CONFIG
    graphs = [name for name in names if name.lower().endswith(MODEL_SUFFIXES) and not name.endswith(".safetensors")]
    # A projector for images comes with a GGUF model, and is none itself.
    graphs = [name for name in graphs if "mmproj" not in name] or graphs
    choices = sorted({SPLIT_PART.sub("-00001-of-", name) for name in graphs})
    if not choices and CONFIG in top:
        return CONFIG
    choices = choices or [files[0] for files in checkpoints_among(names).values()]
    plain = [name for name in choices if name in ("model.onnx", "onnx/model.onnx")]
    if plain or len(choices) == 1:
        return (plain or choices)[0]
    if not choices:
        raise ModelError(f"it holds no model that graphstore reads, only {some_names(names)}")
    listed = some_names(choices + [name for name in top if name == CONFIG], _MAX_CHOICES_SHOWN)
    raise ModelError(f"it holds several models. Name one, as {address}/FILE: {listed}")


@dataclass
class _Repository:
    name: str
    revision: str | None
    # The one that the revision first stood for. Every file comes from it, whatever is pushed meanwhile.
    commit: str | None = None

    @cached_property
    def files(self) -> list[str] | None:
        """None if neither the hub nor its cache can list them. Asking for a file then gives the cause."""
        revision = f"/revision/{quote(self.revision, safe='')}" if self.revision else ""
        url = f"{constants.ENDPOINT}/api/models/{self.name}{revision}"
        try:
            listing = parse_json(_get(url, {}, lambda response: response.read()))
            self.pin(listing.get("sha").optional_text())
            return [entry["rfilename"].text() for entry in listing["siblings"].items()]
        except _UnreachableError:
            return self._cached_files()
        except (ModelError, FileNotFoundError):
            return None

    def pin(self, commit: str | None) -> None:
        if self.commit is None and commit and _COMMIT.fullmatch(commit):
            self.commit = commit

    def url(self, path: str) -> str:
        with _hub_errors():
            return hub.hf_hub_url(self.name, path, revision=self.commit or self.revision)

    @property
    def _cache_folder(self) -> Path:
        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))

    def _cached_files(self) -> list[str] | None:
        folder = self._cache_folder
        names = {"/".join(path.relative_to(folder).parts[2:]) for path in folder.glob("snapshots/*/**/*")}
        return sorted(filter(self.cached, names)) or None

    def cached(self, path: str, revision: str | None = None) -> str | None:
        with _hub_errors():
            found = hub.try_to_load_from_cache(self.name, path, revision=revision or self.revision)
        return found if isinstance(found, str) else None

    def current_copy(self, path: str) -> str | None:
        """The cache's copy, unless the hub says that there is a later one."""
        if self.commit:
            return self.cached(path, self.commit)
        if (copy := self.cached(path)) is None:
            return None
        try:
            with _hub_errors():
                self.pin(hub.get_hf_file_metadata(self.url(path)).commit_hash)
        except (ModelError, FileNotFoundError) as error:
            return None if isinstance(error, FileNotFoundError) else copy
        return self.cached(path, self.commit)

    def download(self, path: str) -> str:
        def attempt() -> str:
            with _hub_errors(), disable_progress_bars():
                return hub.hf_hub_download(self.name, path, revision=self.commit or self.revision)

        copy, name = _retried(attempt), self.revision or "main"
        # The client notes a branch's commit only when it is asked for the branch. Offline, that note finds the copy.
        if self.commit and name != self.commit and ".." not in name and not posixpath.isabs(name):
            with suppress(OSError):
                (note := self._cache_folder / "refs" / name).parent.mkdir(parents=True, exist_ok=True)
                note.write_text(self.commit, "ascii")
        return copy


@dataclass
class HubFile:
    repository: _Repository
    path: str

    @property
    def location(self) -> str:
        return f"hf://{self.repository.name}/{self.path}"

    @cached_property
    def _content(self) -> "str | _Ranges":
        """The path of a whole copy, or else its ranges."""
        repository = self.repository
        if copy := repository.current_copy(self.path):
            return copy
        ranges = _Ranges(repository, self.path)
        ranges.fetch(0, _BLOCK_BYTES)
        size = ranges.seek(0, io.SEEK_END)
        if not (ranges.are_served or self.path.lower().endswith(_HEADER_FIRST)):
            if size > _MAX_UNASKED_BYTES:
                raise _no_ranges(repository.name, self.path)
            return repository.download(self.path)
        if self.path.endswith(".json") and 0 < size <= _MAX_CACHED_BYTES:
            # The cache may be read-only.
            with suppress(ModelError, FileNotFoundError):
                return repository.download(self.path)
        return ranges

    def open(self) -> BinaryIO:
        if isinstance(self._content, str):
            return open(self._content, "rb")
        self._content.seek(0)
        return cast(BinaryIO, self._content)

    def beside(self, relative: str) -> "HubFile | None":
        if posixpath.isabs(relative) or ".." in relative.split("/") or not relative:
            return None
        other = HubFile(self.repository, posixpath.join(posixpath.dirname(self.path), relative))
        if self.repository.files is not None and other.path not in self.repository.files:
            return None
        try:
            other.open().close()
        except FileNotFoundError:
            return None
        except _NoRepositoryError:
            if self.repository.files is not None:
                raise
            return None  # a mirror refuses what it lacks
        return other

    def neighbours(self) -> list[str]:
        folder = posixpath.dirname(self.path)
        if (files := self.repository.files) is not None:
            return [posixpath.basename(path) for path in files if posixpath.dirname(path) == folder]
        return [name for name in _USUAL_FILES if self.beside(name)]

    def file_stats(self) -> dict[str, str]:
        return {}


class _Ranges(io.IOBase):
    def __init__(self, repository: _Repository, path: str) -> None:
        self._repository, self._path = repository, path
        self.are_served = True
        self._position = self._start = self._size = 0
        self._block = b""

    def close(self) -> None:
        """Nothing is held, and the block is kept for the next reader."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        start, block_end = self._position, self._start + len(self._block)
        end = self._size if size < 0 else min(start + size, self._size)
        if start >= end:
            return b""
        if start < self._start or end > block_end:
            # Reading straight on doubles the block; a jump over a weight starts small again.
            ahead = min(2 * len(self._block), _LARGEST_BLOCK_BYTES) if self._start <= start <= block_end else 0
            self.fetch(start, max(end - start, ahead, _BLOCK_BYTES))
        self._position = end
        return self._block[start - self._start : end - self._start]

    def fetch(self, start: int, size: int) -> None:
        headers = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        _get(self._repository.url(self._path), headers, lambda response: self._take(response, start, size))

    def _take(self, response: Any, start: int, size: int) -> None:
        for step in (*response.history, response):
            self._repository.pin(step.headers.get("X-Repo-Commit"))
        total = response.headers.get("Content-Range", "").rpartition("/")[2]
        if response.status_code == 416:
            return  # an empty file has no range to give
        if response.status_code == 206 and total.isdecimal():
            self._start, self._size, self._block = start, int(total), response.read()
            return
        # The whole file is on its way. Only its beginning is taken, and the connection is then closed.
        length = response.headers.get("Content-Length", "")
        if start + size > _MAX_UNASKED_BYTES or response.status_code == 206:
            raise _no_ranges(self._repository.name, self._path)
        wanted = start + size if length.isdecimal() else _MAX_UNASKED_BYTES
        data = bytearray()
        for chunk in response.iter_bytes(_BLOCK_BYTES):
            data += chunk
            if len(data) >= wanted:
                break
        if not length.isdecimal() and len(data) >= wanted:
            raise _no_ranges(self._repository.name, self._path)
        self._start, self._size, self._block = 0, int(length) if length.isdecimal() else len(data), bytes(data)
        self.are_served = False


def _no_ranges(repository: str, path: str) -> ModelError:
    return ModelError(
        f"the server gives no parts of a file, and {path} is too large to fetch whole unasked. "
        f"Run `hf download {repository} {path}`, then ingest it again"
    )


def _get(url: str, headers: dict[str, str], take: Callable[[Any], _T]) -> _T:
    """What `take` makes of the response. It is called again if the connection drops while it reads."""
    if constants.HF_HUB_OFFLINE:
        raise _UnreachableError("it is not in the hub's cache, and HF_HUB_OFFLINE is set. Unset that to fetch it")
    options: dict[str, Any] = {
        "headers": build_hf_headers() | headers,
        "follow_redirects": True,
        "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
        "max_retries": _MAX_RETRIES,
        "retry_on_status_codes": _RETRIED_STATUSES,
        "retry_on_exceptions": (),
    }

    def attempt() -> _T:
        with _hub_errors(), http_stream_backoff("GET", url, **options) as response:
            if response.status_code >= 400 and response.status_code != 416:
                response.read()
                hf_raise_for_status(response)
            return take(response)

    return _retried(attempt)


def _retried(attempt: Callable[[], _T]) -> _T:
    for retry in range(_MAX_RETRIES):
        with suppress(_DroppedError):
            return attempt()
        time.sleep(_FIRST_WAIT_SECONDS * 2**retry)
    return attempt()


@contextmanager
def _hub_errors() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError:
        raise _NoRepositoryError("not a repository's name. Write it as hf://ORG/REPO") from None
    except errors.GatedRepoError:
        raise ModelError("the repository is gated. Ask for access on its page, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise ModelError(_NO_REVISION) from None
    except errors.DisabledRepoError:
        raise ModelError("the repository has been disabled on the hub") from None
    except Exception as error:  # the client's errors are those of whichever HTTP library its version uses
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
            problem = "the hub has no such repository, or it is private. Check the name, or run `hf auth login`"
            raise _NoRepositoryError(problem) from None
        if status == 404:
            what = "file" if isinstance(error, errors.EntryNotFoundError) else "repository or file"
            raise FileNotFoundError(0, f"the hub has no such {what}. {_NAME_A_FILE}") from None
        if status == 429:
            raise _UnreachableError("the hub limits the rate of requests. Wait, or run `hf auth login`") from None
        summary = str(error).partition("\n")[0]
        problem = f"the hub could not be reached ({summary}). Check the connection and try again"
        # To wait again for a server that never answered would only delay the cache's copy.
        is_dropped = status is None and "ConnectTimeout" not in type(error).__name__
        raise (_DroppedError if is_dropped else _UnreachableError)(problem) from None
