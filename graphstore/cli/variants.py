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

_COUNT = click.IntRange(min=1)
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
@click.option("--tensor-parallel", type=_COUNT, metavar="N", help="One card's share when N split each layer.")
@click.option("--expert-parallel", type=_COUNT, metavar="N", help="Spread the experts over N of those cards.")
@click.option("--pipeline-parallel", type=_COUNT, metavar="N", help="Of N stages, the one that needs the most memory.")
@click.option("--weights", metavar="DTYPE", help="Such as bf16, fp8, nvfp4, int8, int4, nf4, mxfp4, q8_0 or q4_k_m.")
@click.option("--group-size", type=_COUNT, metavar="N", help="Quantised weights that share one scale.")
@click.option("--keep", multiple=True, metavar="PATTERN", help="Leave these weights as they are. Repeatable.")
@click.option("--quantize", multiple=True, metavar="PATTERN", help="Quantise these too, such as lm_head. Repeatable.")
@click.option("--activations", metavar="DTYPE", help="The type of every float activation.")
@click.option("--kv", metavar="DTYPE", help="The type of the KV cache.")
@click.option("--train", is_flag=True, help="Append the loss and the backward pass.")
@click.option(
    "--loss",
    type=click.Choice(["cross-entropy", "chunked", "none"]),
    help="Default: cross-entropy in float32. chunked never holds all the logits.",
)
@click.option("--lora", type=_COUNT, metavar="RANK", help="Freeze the weights, and train adapters of this rank.")
@click.option(
    "--lora-targets", multiple=True, metavar="PATTERN,...", help="Such as q_proj,v_proj. Default: all projections."
)
@click.option(
    "--optimizer", type=click.Choice(["sgd", "adam", "adam8bit"]), help="Append its update and its state too."
)
@click.option(
    "--master-weights", type=click.Choice(["fp32", "none"]), help="A float32 copy of 16-bit weights. Default: fp32."
)
@click.option("--gradients", type=click.Choice(["fp32"]), help="Accumulate the gradients in float32.")
@click.option("--checkpoint", is_flag=True, help="Recompute each repeated block in the backward pass.")
@click.option(
    "--freeze", multiple=True, metavar="PATTERN", help="Train no module that matches; * is any text. Repeatable."
)
@click.option("--micro-batches", type=_COUNT, metavar="N", help="Passes in one step. Default: one for each stage.")
@click.option("--data-parallel", type=_COUNT, metavar="N", help="One of N replicas, which share their gradients.")
@click.option(
    "--zero",
    type=click.IntRange(0, 3),
    help="Shard the optimizer's state (1), the gradients (2) and the weights (3, FSDP).",
)
@click.option("--fuse", is_flag=True, help="Partition the nodes into kernels.")
@options.jobs_option
@options.scheduler_option
@options.format_option
@options.db_option
def derive_command(models: tuple[str, ...], form: str, **settings: Any) -> None:
    """Store variants: models as a runtime would run them.

    A variant that is spread over several cards is what one card holds and does. The source files are not needed.

    \b
    Examples:
      graphstore derive resnet50 bert_base --as fused --fuse
      graphstore derive --tag demo --as int8 --weights int8 --activations int8 --fuse
      graphstore derive llama3_8b --as tp4 --serving --fuse --weights fp8 --kv fp8 --tensor-parallel 4
      graphstore derive bert_base --as train --train --optimizer adam
      graphstore derive llama3_8b --as qlora --train --weights nf4 --lora 16 --optimizer adam --checkpoint --fuse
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
