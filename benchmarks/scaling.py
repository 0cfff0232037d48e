"""Ten times the work, and queries on 100,000 models. It needs about 4 GB of temporary disk."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import graphs
from benchmarks.measuring import Row, graphstore, in_turns, timed
from graphstore import Store

_ONE_MODEL = "net_000501"
_PLAIN_SCAN = "SELECT model_id, sum(flops) FROM nodes GROUP BY model_id"


def one_large_graph(folder: Path) -> Iterator[Row]:
    small, large = (
        graphstore(folder / f"{size}.duckdb", "ingest", graphs.residual_graph(folder / "net.onnx", size))
        for size in (100_000, 1_000_000)
    )
    yield Row("Ingest one graph of 1,000,000 nodes", large.seconds, "100,000 nodes", small.seconds)
    yield Row("The same, memory", large.mebibytes, "100,000 nodes", small.mebibytes, "MiB")


def html_report(folder: Path) -> Iterator[Row]:
    graphs.zoo(folder / "zoo", 1000)
    ingest = graphstore(database := folder / "zoo.duckdb", "ingest", folder / "zoo")
    page = graphstore(database, "report", "-o", folder / "report.html")
    yield Row("HTML report on 1,000 models", page.seconds, "their ingest", ingest.seconds)
    sizes = [path.stat().st_size / 1e6 for path in (folder / "report.html", database)]
    yield Row("The same, file size", sizes[0], "their database", sizes[1], "MB")


def large_zoo(folder: Path) -> Iterator[Row]:
    small, large, alone = (folder / f"{name}.duckdb" for name in ("small", "large", "alone"))
    graphs.search_space(folder / "10000", 10_000)
    first, again = (graphstore(small, "ingest", folder / "10000") for _ in range(2))
    yield Row("Ingest 10,000 unchanged models again", again.seconds, "their first ingest", first.seconds)

    nodes = graphs.search_space(folder / "100000", 100_000)
    whole = graphstore(large, "ingest", folder / "100000")
    yield Row(f"Ingest 100,000 distinct graphs ({nodes:,} nodes)", whole.seconds, "10,000", first.seconds)
    yield Row("The same, CPU time", whole.cpu_seconds, "10,000", first.cpu_seconds)
    yield Row("The same, the writer's memory", whole.mebibytes, "10,000", first.mebibytes, "MiB")
    yield Row("The same, file size", large.stat().st_size / 1e6, "10,000", small.stat().st_size / 1e6, "MB")

    commands = (["sql", _PLAIN_SCAN], ["list"], ["report"], ["query", "op_inventory"])
    plain, *others = in_turns(*(partial(graphstore, large, *command) for command in commands))
    for command, usage in zip(commands[1:], others):
        yield Row(f"`{' '.join(command)}` on them", usage.seconds, "a plain `GROUP BY model_id`", plain.seconds)

    graphstore(alone, "ingest", folder / "10000" / "000" / f"{_ONE_MODEL}.onnx")
    for name in ("node_depths", "critical_path", "live_bytes", "cost_by_module"):
        calls = [partial(Store(path).query, name, _ONE_MODEL) for path in (large, alone)]
        among, apart = in_turns(*(partial(timed, call) for call in calls), rounds=9)
        yield Row(f"`{name}` on one of them", among.seconds, "that model alone", apart.seconds)


def many_small_graphs(folder: Path) -> Iterator[Row]:
    """It takes most of an hour."""
    usages = []
    for count in (65_000, 650_000):
        graphs.small_networks(folder / str(count), count)
        usages.append(graphstore(folder / f"{count}.duckdb", "ingest", folder / str(count)))
    few, many = usages
    yield Row("Ingest 650,000 small graphs, CPU time", many.cpu_seconds, "65,000", few.cpu_seconds)
    yield Row("The same, the writer's memory", many.mebibytes, "65,000", few.mebibytes, "MiB")
    for command in (
        ["list"],
        ["match", "(:Conv)->(:Relu)", "--count"],
        ["predict", "--device", "rtx-4090", "--runtime", "torch"],
        ["report"],
        ["sql", "SELECT count(*) FROM models m, nearest_models(m.model)"],
    ):
        few, many = (graphstore(folder / f"{count}.duckdb", *command) for count in (65_000, 650_000))
        yield Row(f"`{' '.join(command)}` on them", many.seconds, "65,000", few.seconds)
