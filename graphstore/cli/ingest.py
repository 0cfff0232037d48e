"""demo, ingest, cost, sweep and profile"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from graphstore.cli import options
from graphstore.cli.options import has_models, open_store, say
from graphstore.cli.progress import finish_batch, run_batch
from graphstore.errors import GraphstoreError
from graphstore.pipeline.discover import looks_like_a_model
from graphstore.pipeline.spool import Spool
from graphstore.report.format import readable_text
from graphstore.report.table import (
    LIST_COLUMNS,
    READABLE_FORMATS,
    SWEEP_COLUMNS,
    assumption_notes,
    write_rows,
    write_summaries,
)

_MAX_ROWS_SHOWN = 40
_MAX_SKIPS_EXPLAINED = 5

_EXAMPLES = Path(__file__).parent.parent / "examples"
_DIMS = {"seq": 128, "height": 224, "width": 224}
_NEXT = """
Try next:
  graphstore show resnet50
  graphstore sql "SELECT op, sum(flops) FROM nodes GROUP BY op ORDER BY 2 DESC"
  graphstore sweep bert_base --dim seq=64,128,512
  graphstore derive resnet50 --as int8 --weights int8 --activations int8 --fuse
  graphstore explore"""

_MAX_NAMED = 8
_PROFILE_HEADINGS = {
    "execution_time_us": "µs",
    "flops_per_second": "reached",
    "bytes_per_second": "traffic",
    "node_id": "id",
}


@click.command("ingest")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--name", help="The name of the one model. Default: from its path.")
@click.option("--tag", "tags", multiple=True, metavar="TAG", help="Tag the models. Repeatable.")
@options.dim_option
@options.input_shape_option
@click.option("--dtype", help="Element type for files that give none, and in place of an LLM config's.")
@click.option("--trace", is_flag=True, help="Build a config's model with transformers and trace it. Needs torch.")
@click.option(
    "--inputs",
    multiple=True,
    metavar="ARG,...",
    help="For StableHLO: the arguments that are inputs, by name or position. The rest are weights.",
)
@click.option("--replace", is_flag=True, help="Let --name overwrite a model from another source.")
@options.jobs_option
@options.scheduler_option
@options.format_option
@options.db_option
def ingest_command(paths: tuple[str, ...], form: str, **settings: Any) -> None:
    """Read, cost and store model files and folders.

    The format comes from the content: ONNX, TFLite, GGUF, .pt2, .ort, OpenVINO, Core ML, StableHLO,
    safetensors, a config.json or a JSON graph.
    A path may also be hf://ORG/REPO[/FILE] or a repository's web address. Weights are never loaded.

    \b
    Examples:
      graphstore ingest models/ --dim seq=128
      graphstore ingest net.onnx --input-shape image=1x3x224x224 --tag vision
    """
    store = open_store()
    _, outcomes = run_batch("Ingesting", partial(store.ingest, paths, keep_outcomes=False, **settings), list_each=True)
    names = Spool(outcome.model for outcome in outcomes if outcome.model and outcome.status != "failed")
    if names and (len(names) <= _MAX_ROWS_SHOWN or form != "table"):
        summary = store.summary(list(names))
        write_summaries(sys.stdout, summary.columns, summary.to_dicts(), LIST_COLUMNS, form)
    if len(names) > _MAX_ROWS_SHOWN or form not in READABLE_FORMATS:
        for note in assumption_notes({"model": o.model, "assumptions": o.assumptions} for o in outcomes):
            say(note.removeprefix("* "))
    passed_over = (outcome for outcome in outcomes if outcome.status == "passed over")
    folders = {Path(outcome.source).parent for outcome in outcomes if outcome.model and outcome.source}
    for number, outcome in enumerate(passed_over):
        if looks_like_a_model(Path(str(outcome.source)), folders) or (not names and number < _MAX_SKIPS_EXPLAINED):
            say(f"passed over {outcome.source}: {outcome.reason}")
    finish_batch(outcomes)
    if not names:
        raise GraphstoreError(f"there are no models in {', '.join(paths)}")


@click.command("demo")
@options.format_option
@options.db_option
def demo_command(form: str) -> None:
    """Ingest the bundled examples and compare them.

    \b
    Example:
      graphstore demo
    """
    store = open_store()
    files = sorted(path for path in _EXAMPLES.iterdir() if path.suffix in (".onnx", ".json"))
    _, outcomes = run_batch("Ingesting", partial(store.ingest, files, tags="demo", dims=_DIMS))
    summary = store.summary([outcome.model for outcome in outcomes if outcome.model])
    shown = [column for column in LIST_COLUMNS if column != "tags"]
    write_summaries(sys.stdout, summary.columns, summary.to_dicts(), shown, form)
    finish_batch(outcomes)
    for line in _NEXT.split("\n"):
        say(line)


@click.command("cost")
@options.models_argument
@options.tag_filter_option
@options.dim_option
@options.input_shape_option
@options.jobs_option
@options.scheduler_option
@options.format_option
@options.db_option
def cost_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Cost stored models again, at other sizes.

    The source files are not needed. A dimension that is not given keeps its size.

    \b
    Example:
      graphstore cost --dim batch=8 --dim seq=512
    """
    store = open_store()
    _, outcomes = run_batch("Costing", partial(store.cost, models, **settings))
    if outcomes or has_models(store):
        summary = store.summary(models, tags=settings["tags"])
        write_summaries(sys.stdout, summary.columns, summary.to_dicts(), LIST_COLUMNS, form)
        finish_batch(outcomes)


@click.command("sweep")
@options.models_argument
@options.tag_filter_option
@options.swept_dim_option
@options.jobs_option
@options.scheduler_option
@options.format_option
@options.db_option
def sweep_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Total the costs at several sizes.

    The rows are also kept in table `sweeps`. The models themselves stay as they are.

    \b
    Example:
      graphstore sweep bert_base --dim seq=128,512 --dim batch=1,8
    """
    store = open_store()
    result, outcomes = run_batch("Sweeping", partial(store.sweep, models, **settings))
    if outcomes or has_models(store):
        if result is not None:
            write_summaries(sys.stdout, result.columns, result.to_dicts(), SWEEP_COLUMNS, form)
        finish_batch(outcomes)


@click.command("profile")
@click.argument("model")
@click.argument("file")
@click.option("--device", help="The hardware that it ran on. Each device keeps its own profile.")
@click.option("--runtime", default="onnxruntime", help="A name for the software. Default: onnxruntime.")
@click.option("--top", type=click.IntRange(min=0), default=10, help="How many bottlenecks to print. Default: 10.")
@click.option("--all", "show_all", is_flag=True, help="Name every node and event that did not match.")
@options.format_option
@options.db_option
def profile_command(model: str, file: str, top: int, show_all: bool, form: str, **run: Any) -> None:
    """Attach an ONNX Runtime profile to a model, and print its bottlenecks.

    Each node gets its median time over the warm runs. The model must be costed at the sizes of those runs.

    \b
    Example:
      graphstore profile resnet50 onnxruntime_profile.json
    """
    store = open_store()
    match = store.profile(model, file, **run)
    slowest = store.query("bottlenecks", model, top)
    write_rows(sys.stdout, slowest.columns, slowest, form, readable=True, headings=_PROFILE_HEADINGS)

    total_us = match.matched_time_us + sum(time_us for *_, time_us in match.unmatched_events)
    flops = store.summary(model).to_dicts()[0]["flops"]
    speed = f": {readable_text('flops_per_second', flops * 1e6 / total_us)}" if flops and total_us else ""
    runs = (
        f"the median over {match.used_run_count} of {match.run_count} runs" if match.run_count > 1 else "one cold run"
    )
    say(f"Timed {match.matched_nodes} nodes, by {runs}. All kernels take {total_us:,.0f} µs{speed}.")
    for title, names in (
        ("Ran as another op, perhaps with their neighbours", [f"{r[1]} as {r[3]}" for r in match.rewritten_nodes]),
        ("Nodes with no event (fused or removed)", [row[1] for row in match.unmatched_nodes]),
        ("Events with no node", [f"{name} ({time_us:,.0f} µs)" for name, _, time_us in match.unmatched_events]),
    ):
        shown = names if show_all else names[:_MAX_NAMED]
        if names:
            more = f", and {len(names) - len(shown)} more (--all names them)" if shown != names else ""
            say(f"{title}: {', '.join(shown)}{more}")
