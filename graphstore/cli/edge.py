"""check, plan and offload"""

import re
import sys
from collections.abc import Callable

import click

from graphstore.cli import options
from graphstore.cli.options import open_store, say
from graphstore.errors import GraphstoreError
from graphstore.limits import MAX_TARGET_BYTES
from graphstore.report.format import bytes_text
from graphstore.report.quantities import COLUMNS, parse_growth, parse_limit
from graphstore.report.table import READABLE_FORMATS, write_rows

runtime_option = click.option(
    "--runtime",
    type=click.Choice(["tflm", "ideal"]),
    help="Whose arena: TensorFlow Lite Micro's, or a lower bound. Default: tflm for a TFLite file, else ideal.",
)


def _budget(column: str, limit: str) -> object:
    """Any other name may be a metric, which only the database can tell."""
    return parse_limit(column, limit) if column in COLUMNS else limit


def _rules(parse: Callable[[str, str], object], example: str) -> Callable[..., dict[str, str]]:
    def read(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
        rules: dict[str, str] = {}
        for text in texts:
            column, equals, limit = map(str.strip, text.partition("="))
            if not equals:
                raise click.BadParameter(f"{text!r} is not of the form {option.metavar}, such as {example}")
            try:
                if parse(column, limit) != parse(column, rules.setdefault(column, limit)):
                    raise click.BadParameter(f"{column!r} is given twice, with different limits")
            except GraphstoreError as error:
                raise click.BadParameter(str(error)) from None
        return rules

    return read


def _op_names(text: str) -> list[str]:
    return re.findall(r"[^\s,]+", re.sub(r"#.*", "", text))


def _read_op_files(context: click.Context, option: click.Parameter, paths: tuple[str, ...]) -> list[str]:
    texts = []
    for path in paths:
        try:
            with open(path, encoding="utf-8-sig") as file:
                texts.append(file.read(MAX_TARGET_BYTES + 1))
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise click.BadParameter(f"cannot read {path!r}: {reason}") from None
        if len(texts[-1]) > MAX_TARGET_BYTES:
            raise click.BadParameter(f"{path!r} is past the limit of {MAX_TARGET_BYTES:,} characters")
    return texts


@click.command("check")
@options.models_argument
@options.tag_filter_option
@click.option(
    "--max",
    "budgets",
    multiple=True,
    metavar="COLUMN=LIMIT",
    callback=_rules(_budget, "flops=5G"),
    help="A budget for arena_bytes, a total or a measured metric, such as flops=5G or latency_ms=20. Repeatable.",
)
@click.option(
    "--runtime", help="For arena_bytes: tflm or ideal, as in `plan`. For a metric: only runs with this runtime."
)
@click.option("--device", help="For a metric: only runs on this device.")
@options.setting_option
@click.option("--baseline", metavar="MODEL", help="The model that --max-growth is measured from.")
@click.option(
    "--max-growth",
    multiple=True,
    metavar="COLUMN=PERCENT",
    callback=_rules(parse_growth, "flops=10%"),
    help="How far a column may exceed the baseline's, such as flops=10%. Repeatable.",
)
@click.option("--ignore-dims", is_flag=True, help="Measure growth even from a baseline that was costed at other sizes.")
@click.option(
    "--allow-ops",
    multiple=True,
    metavar="OP,...",
    help="The only operators that may occur, as Conv, CONV_2D, Conv:int8, com.microsoft::Gelu or com.microsoft::*.",
)
@click.option(
    "--allow-ops-file",
    "op_files",
    multiple=True,
    metavar="FILE",
    callback=_read_op_files,
    help="The same from a file, one a line, with # for comments.",
)
@click.option("--ignore-folded", is_flag=True, help="Allow what a compiler folds away: constants and shape arithmetic.")
@click.option("--exact", is_flag=True, help="Fail on an assumption, and on an unknown cost.")
@options.dim_option
@options.input_shape_option
@options.format_option
@options.db_option
def check_command(
    models: tuple[str, ...],
    tags: tuple[str, ...],
    budgets: dict[str, str],
    runtime: str | None,
    device: str | None,
    settings: dict[str, str],
    baseline: str | None,
    max_growth: dict[str, str],
    ignore_dims: bool,
    allow_ops: tuple[str, ...],
    op_files: list[str],
    ignore_folded: bool,
    exact: bool,
    dims: dict[str, int],
    input_shapes: dict[str, list[int]],
    form: str,
) -> None:
    """Fail if a model is over budget, has grown or uses a forbidden op.

    Prints the offenders and exits with status 1. An unknown value fails.
    A model may be a file's path, which needs no database; --dim and --input-shape are for such files.

    \b
    Examples:
      graphstore check mobilenet_v2 --max flops=5G --max weight_bytes=200MiB
      graphstore check mobilenet_v2 --baseline resnet50 --max-growth flops=10%
    """
    from graphstore.report.check import Rules, Violation, judge

    op_lists = [*allow_ops, *op_files]
    if max_growth and baseline is None:
        raise click.UsageError("--max-growth needs --baseline MODEL")
    if baseline is not None and not max_growth:
        raise click.UsageError("--baseline needs --max-growth, such as --max-growth flops=10%")
    if not (budgets or max_growth or op_lists or exact):
        raise click.UsageError("there is nothing to check. Give --max, --max-growth, --allow-ops or --exact")
    allowed = _op_names("\n".join(op_lists)) if op_lists else None
    rules = Rules(budgets, baseline, max_growth, allowed, ignore_dims, ignore_folded, exact, runtime, device, settings)
    checked, violations, warnings = judge(open_store(), models, tags, rules, dims, input_shapes)

    if form not in READABLE_FORMATS:
        write_rows(sys.stdout, Violation._fields, violations, form)
    elif violations:
        rows = [(violation.model, violation.subject, violation.problem) for violation in violations]
        write_rows(sys.stdout, ["model", "subject", "problem"], rows, form)
    for warning in warnings:
        say(f"Warning: {warning.removeprefix('* ')}")
    of_all = f"{len(checked):,} {'model' if len(checked) == 1 else 'models'}"
    if violations:
        say(f"{len({violation.model for violation in violations}):,} of {of_all} failed")
        sys.exit(1)
    say(f"{of_all} passed")


@click.command("plan")
@click.argument("model", nargs=-1, required=True, metavar="MODEL...")
@runtime_option
@click.option(
    "--alignment",
    type=click.IntRange(min=1),
    default=1,
    metavar="BYTES",
    help="Of each offset. Default: 1; 16 for tflm.",
)
@click.option("--save", is_flag=True, help="Keep the plan, in the tables plans and plan_offsets.")
@options.format_option
@options.db_option
def plan_command(model: tuple[str, ...], runtime: str | None, alignment: int, save: bool, form: str) -> None:
    """Work out the arena that a runtime needs, and each buffer's place.

    No two buffers that are live at the same step overlap. For several models, only the totals are printed.

    \b
    Examples:
      graphstore plan resnet50 --runtime tflm
      graphstore plan resnet50 unet --alignment 64 --save
    """
    from graphstore.report.arena import PLAN_TOTALS, plan_caveats, plan_sentences

    store = open_store()
    plans = {name: store.memory_plan(name, runtime=runtime, alignment=alignment, save=save) for name in model}
    if len(plans) > 1:
        rows = [(name, *(getattr(plan, total) for total in PLAN_TOTALS)) for name, plan in plans.items()]
        write_rows(sys.stdout, ["model", *PLAN_TOTALS], rows, form, readable=True)
        sentences = [f"{name}: {caveat}" for name, plan in plans.items() for caveat in plan_caveats(plan)]
        if any(plan.runtime == "ideal" for plan in plans.values()):
            sentences.append("An ideal plan is a lower bound: it holds only activations.")
    else:
        (plan,) = plans.values()
        buffers = plan.buffers
        write_rows(sys.stdout, buffers.columns, buffers, form)
        sentences = plan_sentences(plan)
    for sentence in sentences:
        say(sentence)


@click.command("offload")
@click.argument("model")
@click.option("--target", required=True, metavar="NAME|FILE", help="ethos-u55, or a TOML file that describes another.")
@options.format_option
@options.db_option
def offload_command(model: str, target: str, form: str) -> None:
    """Say which kernels an accelerator takes, and why not the others.

    crossing_bytes is what a kernel hands to one on the other side.

    \b
    Example:
      graphstore offload mobilenet_v2 --target ethos-u55
    """
    found = open_store().offload(model, target=target)
    write_rows(sys.stdout, found.kernels.columns, found.kernels, form, readable=True)
    share = "" if found.macs_share is None else f", with {found.macs_share:.1%} of the MACs"
    segments = f", in {found.segments:,} separate stretches" if found.segments > 1 else ""
    crossing = "An unknown amount" if found.crossing_bytes is None else bytes_text(found.crossing_bytes)
    say(f"{found.target} takes {found.offloaded_kernels:,} of {len(found.kernels):,} kernels{share}{segments}.")
    if 0 < found.offloaded_kernels < len(found.kernels):
        say(f"{crossing} crosses between it and the CPU.")
    for sentence in found.assumptions:
        say(sentence)
