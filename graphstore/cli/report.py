"""report, diff and export"""

import sys
from pathlib import Path
from typing import Any

import click

from graphstore.cli import options
from graphstore.cli.options import has_models, open_store, say
from graphstore.report.table import FORMATS, write_rows

_MAX_NODES = 30

_FORMATS = ("json", "dot", "mermaid", "graphml", "svg", "parquet")


@click.command("report")
@options.models_argument
@options.tag_filter_option
@click.option("--baseline", metavar="MODEL", help="Give each figure also as a ratio to this model's.")
@click.option("--output", "-o", metavar="FILE", help="Write to a file: .html, .md, .csv, .json or .txt.")
@click.option(
    "--format",
    "form",
    type=click.Choice([*FORMATS, "html"]),
    help="Default: what the file's extension says, else table.",
)
@click.option("--pareto", metavar="X,Y", help="Trade two totals or metrics off, such as top1,latency_ms.")
@options.run_options()
@click.option(
    "--max-detailed",
    type=click.IntRange(min=0),
    metavar="N",
    help="In HTML, how many models get a section of their own. Default: 12.",
)
@options.db_option
def report_command(
    models: tuple[str, ...],
    tags: tuple[str, ...],
    baseline: str | None,
    output: str | None,
    form: str | None,
    **page: Any,
) -> None:
    """Compare models side by side, here or as one HTML file with charts.

    With no MODEL, all are compared. CSV and JSON hold exact integers. Measured metrics stand beside the totals.
    --pareto uses a measured latency where there is one, and a prediction elsewhere.

    \b
    Examples:
      graphstore report
      graphstore report vit_base mobilenet_v2 --baseline resnet50
      graphstore report --tag demo -o report.html
      graphstore report --pareto max:params,latency_ms --device rtx-4090
    """
    from graphstore.report.output import FORMAT_OF_SUFFIX, format_of, print_report, write_report

    path = None if output in (None, "-") else Path(str(output))
    page = {name: value for name, value in page.items() if value is not None}
    if "max_detailed" in page and (form or (path and format_of(path, FORMAT_OF_SUFFIX))) != "html":
        raise click.UsageError("--max-detailed is for the HTML report. Add -o report.html")
    if form == "html" and path is None and sys.stdout.isatty():
        raise click.UsageError("the HTML report is several megabytes. Add -o report.html")
    store = open_store()
    if path is not None:
        write_report(store, path, models, tags=tags, baseline=baseline, format=form, notify=say, **page)
        say(f"wrote {path}")
    elif models or tags or baseline or form == "html" or has_models(store):
        print_report(sys.stdout, store, models, tags=tags, baseline=baseline, form=form or "table", notify=say, **page)
    elif form == "json":
        write_rows(sys.stdout, [], [], form)


@click.command("diff")
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@click.option("--all", "show_all", is_flag=True, help=f"List every node that differs, not the first {_MAX_NODES}.")
@options.format_option
@options.db_option
def diff_command(before: str, after: str, show_all: bool, form: str) -> None:
    """Compare two models: totals, ops, and nodes added, removed or changed.

    Nodes are matched by structure, so names do not matter. CSV holds the nodes; JSON holds everything.

    \b
    Example:
      graphstore diff resnet50 mobilenet_v2
    """
    from graphstore.report.compare import size_warning, write_diff

    diff = open_store().diff(before, after)
    write_diff(sys.stdout, diff, form, None if show_all else _MAX_NODES)
    if warning := size_warning(diff):
        say(f"Warning: {warning}")


@click.command("export")
@options.models_argument
@options.tag_filter_option
@click.option("--format", "form", type=click.Choice(_FORMATS), help="Default: what the file's extension says.")
@click.option("--output", "-o", metavar="PATH", help="A file; a folder for Parquet or several models. Default: print.")
@click.option("--color", type=click.Choice(["family", "cost"]), help="What a drawing is coloured by. Default: family.")
@click.option("--depth", type=click.IntRange(min=1), help="Draw each module at this depth as one box.")
@click.option("--hide-constants", is_flag=True, default=None, help="Leave out constants and shape arithmetic.")
@click.option("--around", metavar="NODE", help="Draw only the neighbourhood of this node, by id or name.")
@click.option("--radius", type=click.IntRange(min=0), help="How many edges that reaches. Default: 3.")
@options.db_option
def export_command(
    models: tuple[str, ...], tags: tuple[str, ...], form: str | None, output: str | None, **drawing: Any
) -> None:
    """Write models as JSON that `ingest` reads, as drawings, or as Parquet tables.


    \b
    Examples:
      graphstore export resnet50 -o resnet50.json
      graphstore export bert_base --depth 4 --hide-constants -o bert.dot
      graphstore export --format parquet -o tables
    """
    from graphstore.cli.progress import progress_bar
    from graphstore.report.draw import View
    from graphstore.report.export import export, model_texts, selected_names
    from graphstore.report.selection import select

    drawing = {name: value for name, value in drawing.items() if value is not None}
    if drawing and (form in ("json", "parquet") or (not form and str(output).endswith(".json"))):
        raise click.UsageError(f"--{next(iter(drawing)).replace('_', '-')} is for drawings.")
    if (around := drawing.get("around", "")).isdecimal():
        drawing["around"] = int(around)
    store = open_store()
    if output not in (None, "-"):
        with progress_bar("Exporting") as move:
            files = export(store, str(output), models, tags=tags, format=form, progress=move, **drawing)
        say(f"wrote {files[0]}" if len(files) == 1 else f"wrote {len(files)} files in {files[0].parent}")
        return
    if form is None:
        raise click.UsageError("Give a --format, or a file with -o.")
    names = selected_names(store, select(store, models, tags))
    if form == "parquet" or len(names) > 1:
        raise click.UsageError("That makes several files. Give a folder with -o.")
    sys.stdout.writelines(text for _, text in model_texts(store, names, form, View(**drawing)))
