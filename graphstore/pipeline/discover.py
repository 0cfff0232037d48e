"""The files behind the paths that the user gave, and a model's name from its path."""

import os
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import count, groupby
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from graphstore.errors import ModelError
from graphstore.formats.checkpoint.files import Folder
from graphstore.formats.checkpoint.side_files import MODULES, module_folders
from graphstore.formats.hub_address import canonical_address, is_remote
from graphstore.formats.source import CONFIG, SPLIT_PART, LocalFile, names_in
from graphstore.pipeline.spool import Spool

_SAYS_NOTHING = re.compile(
    r"(diffusion_pytorch_)?model|config|graph|onnx|gguf|export(ed)?|snapshots|\d{1,2}|[0-9a-f]{40}", re.IGNORECASE
)
_EXTENSION = re.compile(
    r"(-\d{5}-of-\d{5,6})?\.(safetensors(\.index\.json)?|mlpackage|stablehlo|[A-Za-z][A-Za-z0-9]{0,7})$"
)
_IN_HUB_CACHE = re.compile(r"(?:^|/)models--(?:([^/]+?)--)?([^/]+)/snapshots/[^/]+/(.+)")
_MODEL_SUFFIXES = (
    ".onnx", ".gguf", ".ggml", ".pt2", ".tflite", ".ort", ".pt", ".pth", ".ckpt", ".h5", ".hdf5", ".keras", ".pb",
    ".mlmodel", ".pdmodel", ".engine", ".pte",
)  # fmt: skip
# A Core ML package is a folder, in which this file is the model.
_IN_PACKAGE = "Data/com.apple.CoreML/model.mlmodel"
_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin")


class Candidate(NamedTuple):
    location: str
    # A file that the user named must be a model; one met in a folder need not be.
    is_named: bool
    # Settled without reading it: why it is passed over, or why it failed.
    passed_over: str | None = None
    failure: str | None = None


def find_candidates(paths: Iterable[str | os.PathLike[str]]) -> Spool[Candidate]:
    """Each file once. Only the folders, the links and the files that were named are held in memory."""
    given = [os.fspath(path) for path in paths]
    named = {path: list(_models_at(path)) for path in given if not os.path.isdir(os.path.expanduser(path))}
    as_named = {candidate.location: candidate for candidates in named.values() for candidate in candidates}
    found, named_so_far, walked = Spool[Candidate](), set[str](), set[str]()
    for path in given:
        walked_before = set() if path in named else set(walked)
        for folder, candidates in groupby(named.get(path) or _models_at(path), lambda c: os.path.dirname(c.location)):
            is_met_again = path not in named and folder in walked_before
            # The parts of one model all lead to its first file.
            entries = set[str]()
            for candidate in candidates:
                location = candidate.location
                if location in as_named and location not in named_so_far:
                    named_so_far.add(location)
                    found.append(as_named[location])
                elif location not in as_named and location not in entries and not is_met_again:
                    found.append(candidate)
                    entries.update([location] if ".safetensors" in location or SPLIT_PART.search(location) else [])
            walked.update([] if path in named else [folder])
    return found


def _models_at(given: str) -> Iterator[Candidate]:
    """A file of weights, or a later part of a split file, stands for the file that its model is read from."""
    folders = lru_cache(1)(lambda path: Folder(LocalFile(os.path.join(path, CONFIG))))
    for candidate in [Candidate(canonical_address(given), True)] if is_remote(given) else _local(given):
        path, name = os.path.split(candidate.location)
        if ".safetensors" in name and not (is_remote(given) or candidate.failure or candidate.passed_over):
            entry = folders(path).entry_for(name)
            if entry != name and not candidate.is_named:
                continue  # the walk meets that file too
            candidate = candidate._replace(location=os.path.join(path, entry))
            if not candidate.is_named and folders(path).of_config:
                candidate = candidate._replace(passed_over="further weights of the model beside it")
        first_part = SPLIT_PART.sub("-00001-of-", candidate.location)
        if first_part != candidate.location and (is_remote(given) or os.path.isfile(first_part)):
            candidate = candidate._replace(location=first_part)
        yield candidate


def _local(given: str) -> Iterator[Candidate]:
    path = Path(os.path.expanduser(given))
    if os.path.isdir(path):
        yield from _walk(os.path.realpath(path))
    elif os.path.isfile(path):
        # A link to a file keeps its own name, which in a hub's cache is the only telling one.
        yield Candidate(os.path.join(os.path.realpath(path.parent), path.name), True)
    else:
        problem = "not a regular file" if os.path.exists(path) else "no such file or folder"
        yield Candidate(given, True, failure=problem)


def _walk(root: str) -> Iterator[Candidate]:
    errors: list[OSError] = []
    paths = Spool(_files_below(root, errors))
    real_folder = cache(os.path.realpath)

    def resolved(path: str) -> str:
        folder, name = os.path.split(path)
        if os.path.islink(path):
            return os.path.realpath(path)
        return path if real_folder(folder) == folder else os.path.join(real_folder(folder), name)

    # Of several paths to one file, the file itself is read, or else the first link.
    targets = {path: target for path in paths if (target := resolved(path)) != path}
    first_paths = {target: path for path, target in reversed(targets.items())}
    first_paths |= {path: path for path in paths if path in first_paths}
    for path in paths:
        first = first_paths[targets[path]] if path in targets else path
        if not os.path.isfile(path):
            yield Candidate(path, False, passed_over="not a regular file" if os.path.exists(path) else "a broken link")
        elif first != path and not _is_of_a_checkpoint(path, first):
            yield Candidate(path, False, passed_over=f"the same file as {first}")
        elif os.path.basename(path).lower() == CONFIG and _has_export(Path(path).parent):
            yield Candidate(path, False, passed_over="it describes the exported model beside it")
        else:
            yield Candidate(path, False)
    yield from (Candidate(str(error.filename), True, failure=f"cannot be read: {error.strerror}") for error in errors)


def _is_of_a_checkpoint(path: str, export: str) -> bool:
    """Two checkpoints may share one config, and differ in their weights."""

    def weights(config: str) -> set[str]:
        folder = os.path.dirname(config)
        return {os.path.realpath(os.path.join(folder, n)) for n in names_in(folder) if n.endswith(".safetensors")}

    return os.path.basename(path) == CONFIG and bool(weights(path) - weights(export))


def _files_below(root: str, errors: list[OSError]) -> Iterator[str]:
    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=errors.append, followlinks=True):
        real = os.path.realpath(folder)
        subfolders[:] = [] if real in visited else sorted(name for name in subfolders if name[0] != ".")
        if real in visited:
            continue
        visited.add(real)
        if {"blobs", "snapshots"} <= set(subfolders):
            subfolders[:] = ["snapshots"]  # a hub's cache, whose links alone give the blobs their names
        elif os.path.basename(real) == "snapshots":
            with suppress(OSError, ValueError):
                current = Path(real).with_name("refs").joinpath("main").read_text("utf-8").strip()
                subfolders.sort(key=lambda revision: revision != current)
        if real.lower().endswith(".mlpackage") and os.path.isfile(program := os.path.join(real, _IN_PACKAGE)):
            subfolders.clear()
            yield program
            continue
        if MODULES in names and CONFIG in names and not _has_export(Path(real)):
            # They are read with the config, which also says what is wrong with the list.
            with suppress(ModelError, OSError):
                parts = module_folders(LocalFile(os.path.join(real, CONFIG)))
                subfolders[:] = [name for name in subfolders if name not in parts]
        yield from (os.path.join(real, name) for name in sorted(names) if name[0] != ".")


def _has_export(folder: Path) -> bool:
    patterns = ("[!.]*.[oO][nN][nN][xX]", "[oO][nN][nN][xX]/[!.]*.[oO][nN][nN][xX]")
    return any(path.is_file() for pattern in patterns for path in folder.glob(pattern))


def looks_like_a_model(path: Path, folders_with_models: Container[Path]) -> bool:
    """Whether the user should hear that it was passed over. Weights beside a model belong to that model."""
    name = path.name.lower()
    if _WEIGHTS.fullmatch(name):
        return path.parent not in folders_with_models and path.parent / "onnx" not in folders_with_models
    return name == CONFIG or name.endswith(_MODEL_SUFFIXES)


def free_name(location: str, taken: Container[str]) -> str:
    return next(name for name in names_for(location) if name not in taken)


def names_for(location: str) -> Iterator[str]:
    """Without end, the best first."""
    location = location.removesuffix(f"/{_IN_PACKAGE}")
    cached = _IN_HUB_CACHE.search(location.replace(os.sep, "/"))
    return _cached_names(*cached.groups()) if cached else _path_names(location)


def _cached_names(owner: str | None, repository: str, file: str) -> Iterator[str]:
    """Each begins with the repository, or with its owner."""
    parts = _EXTENSION.sub("", file).split("/")
    short = "/".join([repository, *(part for part in parts if not _SAYS_NOTHING.fullmatch(part))])
    yield short
    if owner:
        yield f"{owner}/{short}"
    yield from (f"{short}-{number}" for number in count(2))


def _path_names(location: str) -> Iterator[str]:
    """The shortest telling name, then longer ones with more of the path."""
    path = location.removeprefix("hf:").replace("%2F", "-") if location.startswith("hf:") else location
    *folders, file = PurePosixPath(path.replace(os.sep, "/")).parts
    stem = _EXTENSION.sub("", file)
    if location.startswith("hf:") and len(folders) <= 2 and not _SAYS_NOTHING.fullmatch(stem):
        stem = file  # a repository, whose name may have a dot
    parts = [part for part in folders if part.strip("/")] + [stem or file]
    # A folder of versions (resnet/1/model.onnx) says nothing, but a file named 1.onnx is called 1.
    end = len(parts)
    while end > 1 and _SAYS_NOTHING.fullmatch(parts[end - 1]) and not (end == len(parts) and stem.isdigit()):
        end -= 1
    yield parts[end - 1]
    for start in reversed(range(end)):
        if start < end - 1:
            yield "/".join(parts[start:end])
        if end < len(parts) and start >= end - 2:
            yield "/".join(parts[start:])
    yield from (f"{parts[end - 1]}-{number}" for number in count(2))
