"""This tree beside the last release, whose source is taken from git."""

import compileall
import io
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from functools import partial, wraps
from pathlib import Path

from benchmarks import graphs
from benchmarks.measuring import OTHER_PYTHON, ROOT, Row, Usage, graphstore, in_turns, run

LAST_RELEASE = "a5078e6"
_BESIDE = "the last release"
_ZOO_MODELS = 500
_SWEPT_BATCHES = range(2, 10)
_SHAPES_ONLY = """
import sys, pathlib, onnx_ir, onnx_shape_inference
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    onnx_shape_inference.infer_symbolic_shapes(onnx_ir.load(path), warn_on_missing=False)
"""

_Benchmark = Callable[[Path, list[Path]], Iterator[Row]]


def _with_trees(benchmark: _Benchmark) -> Callable[[Path], Iterator[Row]]:
    """Gives it this tree and the release's, both compiled as an installation would be."""

    @wraps(benchmark)
    def compared(folder: Path) -> Iterator[Row]:
        try:
            archive = subprocess.run(["git", "archive", LAST_RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            print(f"Skipped {benchmark.__name__}: it needs git and the commit {LAST_RELEASE}", file=sys.stderr)
            return
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / "release")
        for tree in (trees := [ROOT, folder / "release"]):
            compileall.compile_dir(tree / "graphstore", quiet=1)
        yield from benchmark(folder, trees)

    return compared


def _database(folder: Path, tree: Path) -> Path:
    return folder / f"{'ours' if tree == ROOT else 'theirs'}.duckdb"


def _ingest_anew(folder: Path, tree: Path, path: Path) -> Usage:
    (database := _database(folder, tree)).unlink(missing_ok=True)
    return graphstore(database, "ingest", path, tree=tree)


def _on_copy(folder: Path, tree: Path, *arguments: object) -> Usage:
    return graphstore(shutil.copy(_database(folder, tree), folder / "copy.duckdb"), *arguments, tree=tree)


def _times(work: str, ours: Usage, theirs: Usage, beside: str = _BESIDE) -> Iterator[Row]:
    yield Row(work, ours.seconds, beside, theirs.seconds)
    yield Row("The same, CPU time", ours.cpu_seconds, beside, theirs.cpu_seconds)


@_with_trees
def first_ingest(folder: Path, trees: list[Path]) -> Iterator[Row]:
    model = graphs.EXAMPLES / "resnet50.onnx"
    usages = in_turns(*(partial(_ingest_anew, folder, tree, model) for tree in trees), rounds=7)
    yield from _times("Ingest ResNet-50 into a new database", *usages)


@_with_trees
def throughput(folder: Path, trees: list[Path]) -> Iterator[Row]:
    nodes = graphs.zoo(folder / "zoo", _ZOO_MODELS)
    ours, theirs = (_ingest_anew(folder, tree, folder / "zoo") for tree in trees)
    work = f"Ingest {_ZOO_MODELS} distinct graphs ({nodes:,} nodes)"
    yield from _times(work, ours, theirs)
    shapes_only = run(OTHER_PYTHON, "-c", _SHAPES_ONLY, folder / "zoo")
    yield from _times(work, ours, shapes_only, "onnx-shape-inference, shapes only")


@_with_trees
def costing(folder: Path, trees: list[Path]) -> Iterator[Row]:
    graphs.zoo(folder / "zoo", _ZOO_MODELS, is_batch_open=True)
    for tree in trees:
        _ingest_anew(folder, tree, folder / "zoo")
    usages = (_on_copy(folder, tree, "cost", "--dim", "batch=3") for tree in trees)
    yield from _times(f"`cost` of {_ZOO_MODELS} stored graphs at another batch", *usages)

    steps = ["--weights", "int8", "--activations", "int8", "--fuse"]
    names = sorted(path.stem for path in (folder / "zoo").iterdir())[::5]
    usages = (_on_copy(folder, tree, "derive", *names, "--as", "int8", *steps) for tree in trees)
    yield from _times(f"`derive {' '.join(steps)}` of {len(names)} of them", *usages)

    def further_point(tree: Path) -> Usage:
        batches = ("1", ",".join(map(str, [1, *_SWEPT_BATCHES])))
        one, more = (_on_copy(folder, tree, "sweep", "--dim", f"batch={sizes}") for sizes in batches)
        return Usage(*((after - before) / len(_SWEPT_BATCHES) for before, after in zip(one, more)))

    yield from _times("Each further point of a `sweep` of them", *map(further_point, trees))


@_with_trees
def large_graph(folder: Path, trees: list[Path]) -> Iterator[Row]:
    model = graphs.residual_graph(folder / "net.onnx", 1_000_000)
    ours, theirs = (_ingest_anew(folder, tree, model) for tree in trees)
    yield from _times("Ingest one graph of 1,000,000 nodes", ours, theirs)
    yield Row("The same, memory", ours.mebibytes, _BESIDE, theirs.mebibytes, "MiB")
