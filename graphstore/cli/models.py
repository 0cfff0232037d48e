"""list, show, tag and rm"""

import sys
from typing import Any

import click

from graphstore.cli import options
from graphstore.cli.options import has_models, open_store, say
from graphstore.report.table import LIST_COLUMNS, write_rows, write_summaries


@click.command("list")
@options.tag_filter_option
@options.run_options()
@options.format_option
@options.db_option
def list_command(tags: tuple[str, ...], form: str, **run: Any) -> None:
    """List the models with their main costs, and what was measured at their present sizes.

    CSV and JSON hold every column of `model_summary`, exactly.

    \b
    Example:
      graphstore list --tag vision
    """
    from graphstore.db.calibrations import Run
    from graphstore.report.measured import add_metrics, require_device

    store = open_store()
    if has_models(store):
        with store.snapshot():
            require_device(store, run["device"])
            rows = (summary := store.summary(tags=tags)).to_dicts()
            metrics = add_metrics(store, rows, Run(**run))
        shown = [*LIST_COLUMNS[:-2], *metrics, *LIST_COLUMNS[-2:]]
        write_summaries(sys.stdout, summary.columns + metrics, rows, shown, form)
    elif form == "json":
        write_rows(sys.stdout, [], [], form)


@click.command("tag")
@click.argument("model")
@click.argument("tags", nargs=-1, metavar="[TAG...]")
@click.option("--remove", is_flag=True, help="Remove these tags instead.")
@options.format_option
@options.db_option
def tag_command(model: str, tags: tuple[str, ...], remove: bool, form: str) -> None:
    """Add or remove a model's tags, and print them.

    \b
    Examples:
      graphstore tag resnet50 vision baseline
      graphstore tag resnet50 baseline --remove
    """
    store = open_store()
    if tags:
        held = store.tag(model, remove=tags) if remove else store.tag(model, add=tags)
    else:
        held = {row["model"]: row["tags"] for row in store.summary(model).to_dicts()}
    write_rows(sys.stdout, ["model", "tags"], held.items(), form, readable=True)


@click.command("rm")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@options.db_option
def rm_command(models: tuple[str, ...]) -> None:
    """Remove models from the database. Their files are not touched.

    \b
    Example:
      graphstore rm unet
    """
    open_store().remove(models)
    for model in dict.fromkeys(models):
        say(f"removed {model}")


@click.command("show")
@click.argument("model")
@click.option("--tree", is_flag=True, help="Print the module tree with its costs instead.")
@click.option("--depth", type=click.IntRange(min=1), help="How many levels of the tree. Default: all.")
@click.option("--nodes", is_flag=True, help="Print the layer table instead: every node, in order.")
@options.format_option
@options.db_option
def show_command(model: str, tree: bool, depth: int | None, nodes: bool, form: str) -> None:
    """Describe one model: totals, inputs, op mix, costliest nodes and what is unknown.

    \b
    Examples:
      graphstore show resnet50
      graphstore show bert_base --tree --depth 4
    """
    from graphstore.report.show import write_layer_table, write_module_tree, write_overview

    if nodes and (tree or depth):
        raise click.UsageError("Give either --tree or --nodes, not both.")
    if tree or depth:
        write_module_tree(sys.stdout, open_store(), model, depth, form)
    else:
        (write_layer_table if nodes else write_overview)(sys.stdout, open_store(), model, form)
