"""derive"""

import sys
from functools import partial
from typing import Any

import click

from graphstore.cli import options
from graphstore.cli.options import open_store, say
from graphstore.cli.progress import finish_batch, run_batch
from graphstore.errors import GraphstoreError
from graphstore.report.table import write_summaries

_MAX_ROWS_SHOWN = 40
_DERIVED_COLUMNS = (
    "model", "weight_bytes", "flops", "memory_bytes", "peak_activation_bytes", "kv_cache_bytes", "kernel_count",
    "standard_dims",
)  # fmt: skip


@click.command("derive")
@options.models_argument
@options.tag_filter_option
@click.option(
    "--as", "label", required=True, metavar="LABEL", help="Each variant is named MODEL@LABEL, and tagged LABEL."
)
@click.option(
    "--serving", is_flag=True, help="Run a decoder as a server does: masks save work, the cache stays in place."
)
@click.option("--tensor-parallel", type=click.IntRange(min=1), metavar="N", help="One rank's share of N.")
@click.option("--weights", metavar="DTYPE", help="Such as fp16, bf16, fp8, int8, int4, nf4, mxfp4, q4_k or q8_0.")
@click.option("--group-size", type=click.IntRange(min=1), metavar="N", help="Quantised weights that share one scale.")
@click.option("--activations", metavar="DTYPE", help="The type of every float activation.")
@click.option("--kv", metavar="DTYPE", help="The type of the KV cache.")
@click.option("--train", is_flag=True, help="Append the backward pass.")
@click.option("--optimizer", type=click.Choice(["sgd", "adam"]), help="Append its update and its state too.")
@click.option("--checkpoint", is_flag=True, help="Recompute each repeated block in the backward pass.")
@click.option(
    "--freeze", multiple=True, metavar="PATTERN", help="Train no module that matches; * is any text. Repeatable."
)
@click.option("--fuse", is_flag=True, help="Partition the nodes into kernels.")
@options.jobs_option
@options.scheduler_option
@options.format_option
@options.db_option
def derive_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Store variants: models as a runtime would run them.

    The steps run in the order listed here. The source files are not needed.

    \b
    Examples:
      graphstore derive resnet50 bert_base --as fused --fuse
      graphstore derive --tag demo --as int8 --weights int8 --activations int8 --fuse
      graphstore derive llama3_8b --as tp4 --serving --fuse --weights fp8 --kv fp8 --tensor-parallel 4
      graphstore derive bert_base --as train --train --optimizer adam
    """
    store = open_store()
    _, outcomes = run_batch("Deriving", partial(store.derive, models, **settings), list_each=True)
    for outcome in outcomes:
        if outcome.status == "passed over":
            say(f"passed over {outcome.source}: {outcome.reason}")
    names = [outcome.model for outcome in outcomes if outcome.model]
    if names and (len(names) <= _MAX_ROWS_SHOWN or form != "table"):
        summary = store.summary(names)
        write_summaries(sys.stdout, summary.columns, summary.to_dicts(), _DERIVED_COLUMNS, form)
    finish_batch(outcomes)
    if not names:
        raise GraphstoreError("no variant was derived")
