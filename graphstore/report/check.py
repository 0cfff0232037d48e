"""Holds models to budgets, to a baseline and to a list of operators. What is not known never passes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from graphstore.db.calibrations import Run
from graphstore.db.catalog import EVERY_MODEL
from graphstore.db.spelling import sql_text
from graphstore.errors import GraphstoreError
from graphstore.metrics import LATENCY, TOTALS, totals_of
from graphstore.report.checked_files import paths_among, store_with_files
from graphstore.report.format import dims_text, readable_text, shape_text, total_or_bound
from graphstore.report.measured import metric_names, metrics_of, require_device
from graphstore.report.quantities import ARENA, COLUMNS, parse_growth, parse_limit, parse_metric_limit
from graphstore.report.selection import Record, Selection, listed, older_rules_notes, records, select
from graphstore.report.table import assumption_notes
from graphstore.store import Names, Store

_NO_ARENA = "unknown_arena_reason"
_LOWER_BOUND = (
    "arena_bytes is a lower bound, with no scratch, state or runtime: pass --runtime tflm or --runtime ideal."
)


class Violation(NamedTuple):
    """One rule that one model breaks."""

    model: str
    # max, max_growth, allowed_ops or exact
    rule: str
    # The column, or the operator.
    subject: str
    # The model's total, or its number of such nodes. None if unknown.
    value: float | None
    # The most that would pass. None if the baseline gives no limit.
    limit: float | None
    problem: str


class Verdict(NamedTuple):
    models: list[str]
    violations: list[Violation]
    # What the verdict rests on: assumptions, and numbers from older rules.
    warnings: list[str]


class Rules(NamedTuple):
    """The arguments of `check` of these names."""

    budgets: Mapping[str, int | float | str]
    baseline: str | None
    max_growth: Mapping[str, str]
    allowed_ops: Names | None
    ignore_dims: bool
    ignore_folded: bool
    exact: bool
    runtime: str | None
    device: str | None = None
    settings: Mapping[str, object] | None = None


def check(
    store: Store,
    models: Names = EVERY_MODEL,
    *,
    tags: Names = (),
    budgets: Mapping[str, int | float | str] | None = None,
    baseline: str | None = None,
    max_growth: Mapping[str, str] | None = None,
    allowed_ops: Names | None = None,
    ignore_dims: bool = False,
    ignore_folded: bool = False,
    exact: bool = False,
    runtime: str | None = None,
    device: str | None = None,
    settings: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    notify: Callable[[str], None] | None = None,
) -> list[Violation]:
    """What the named models, or all, do wrong; empty if they pass. With no model or no rule, it raises.

    A model or the baseline may be a file's path, which is read at `dims` and `input_shapes` and is not stored.
    `budgets` limits columns of `model_summary`, as in {"flops": "5G"}, and the `arena_bytes` of a plan for `runtime`.
    It also limits a metric, such as `latency_ms`, in every run that `device`, `runtime` and `settings` leave.
    `max_growth` limits totals against `baseline`, as in {"params": "10%"}; a cost at other sizes than the baseline's
    fails unless `ignore_dims`. `allowed_ops` lists each operator that may occur, as `Conv`, `CONV_2D`,
    `com.microsoft::Gelu` or `com.microsoft::*`, and `Conv:int8` for one dtype. With `ignore_folded`, what a compiler
    folds away need not be listed. With `exact`, an assumption or an unknown cost fails. `notify` hears of assumptions
    that do not, and of older rules.
    """
    rules = Rules(budgets or {}, baseline, max_growth or {}, allowed_ops, ignore_dims, ignore_folded, exact, runtime)
    rules = rules._replace(device=device, settings=settings)
    verdict = judge(store, models, tags, rules, dims, input_shapes)
    if notify:
        for warning in verdict.warnings:
            notify(warning)
    return verdict.violations


def judge(
    store: Store,
    models: Names,
    tags: Names,
    rules: Rules,
    dims: Mapping[str, int] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
) -> Verdict:
    """Like `check`, and also says which models were checked."""
    if (rules.baseline is None) == bool(rules.max_growth):
        raise GraphstoreError("baseline and max_growth go together. Give both or neither")
    if not rules.budgets and not rules.max_growth and rules.allowed_ops is None and not rules.exact:
        raise GraphstoreError("there is nothing to check. Give budgets, max_growth, allowed_ops or exact")
    if models is not EVERY_MODEL:
        models = listed(models)
    names = [*models, rules.baseline] if rules.baseline else list(models)
    if not (paths := paths_among(store, names)):
        if dims or input_shapes:
            raise GraphstoreError("sizes can be given only for a file. For a stored model, use `graphstore cost`")
        return _verdict(store, models, tags, rules)
    if tags or models is EVERY_MODEL:
        raise GraphstoreError(f"{paths[0]} is a file, so each model to check must be named, and not chosen by a tag")
    with store_with_files(store, names, paths, dims, input_shapes) as passing:
        return _verdict(passing, models, (), rules)


def _verdict(store: Store, models: Names, tags: Names, rules: Rules) -> Verdict:
    metrics = {LATENCY, *metric_names(store)}.intersection(rules.budgets).difference(COLUMNS)
    limits = {column: parse_limit(column, limit) for column, limit in rules.budgets.items() if column not in metrics}
    growths = {column: parse_growth(column, growth) for column, growth in rules.max_growth.items()}
    with store.snapshot():
        selection = select(store, models, tags, rules.baseline)
        involved = selection.ordered(_summaries(store, selection.where()))
        chosen = {row["model"] for row in records(store, f"SELECT model FROM models{selection.where(False)}")}
        rows = [row for row in involved if row["model"] in chosen]
        if ARENA in limits | growths:
            _add_arenas(store, involved if ARENA in growths else rows, rules.runtime)
        found = [violation for row in rows for violation in _over_budget(row, limits)]
        for metric in sorted(metrics):
            found += _over_in_a_run(store, selection, rows, metric, rules)
        if rules.baseline is not None:
            found += _over_baseline(store, selection, involved, growths, rules.ignore_dims)
        if rules.allowed_ops is not None:
            found += _forbidden_ops(store, selection, listed(rules.allowed_ops), rules.ignore_folded)
        # Growth from an assumed baseline is no more exact than the baseline.
        if rules.exact:
            found += (violation for row in involved for violation in _inexact(row))
        warnings = older_rules_notes(store, selection) + ([] if rules.exact else assumption_notes(involved))
    places = {row["model"]: place for place, row in enumerate(involved if rules.exact else rows)}
    is_only_yardstick = not rules.budgets and rules.allowed_ops is None and not rules.exact
    checked = [model for model in places if not (is_only_yardstick and model == rules.baseline)]
    return Verdict(checked, sorted(found, key=lambda violation: places[violation.model]), warnings)


def _summaries(store: Store, where: str) -> list[Record]:
    return records(store, f"SELECT * EXCLUDE (op_counts, dims, tags) FROM model_summary{where} ORDER BY model")


def _add_arenas(store: Store, rows: list[Record], runtime: str | None) -> None:
    """Each is planned now, with the alignment of any saved plan, and nothing is written."""
    from graphstore.pipeline.plan import UnknownPlanError

    saved = {row["model"]: row for row in records(store, "SELECT model, runtime, alignment FROM plans")}
    for row in rows:
        before = saved.get(row["model"], {"runtime": None, "alignment": 1})
        # A saved lower bound must not stand in for what the file's own runtime needs.
        wanted = runtime or ("tflm" if before["runtime"] == "tflm" else None)
        try:
            plan = store.memory_plan(row["model"], runtime=wanted, alignment=before["alignment"])
        except UnknownPlanError as error:
            row |= {ARENA: None, _NO_ARENA: error.reason}
            continue
        if plan.not_tflm_reason:
            row |= {ARENA: None, _NO_ARENA: f"{plan.not_tflm_reason}. `--runtime ideal` checks a lower bound"}
            continue
        is_bound = plan.runtime == "ideal" and runtime is None
        row[ARENA] = plan.arena_bytes
        row["assumptions"] = [*row["assumptions"], *plan.assumptions, *([_LOWER_BOUND] if is_bound else [])]


def _over_budget(row: Record, limits: Mapping[str, int]) -> Iterator[Violation]:
    for column, limit in limits.items():
        value = row[column]
        if value is None:
            yield Violation(row["model"], "max", column, None, limit, _unknown(row, column))
        elif value > limit:
            value_text, limit_text = _told_apart(column, value, limit)
            yield Violation(row["model"], "max", column, value, limit, f"{value_text} is over {limit_text}")


def _over_in_a_run(
    store: Store, selection: Selection, rows: list[Record], metric: str, rules: Rules
) -> Iterator[Violation]:
    """A prediction never passes for a measurement."""
    require_device(store, rules.device)
    limit = parse_metric_limit(metric, rules.budgets[metric])
    run = Run(rules.device, None if rules.runtime == "ideal" else rules.runtime, rules.settings)
    measured = metrics_of(store, run, selection.where()).get(metric, {})
    for model in (row["model"] for row in rows):
        if model not in measured:
            problem = "unknown: it is not measured on this graph at its present sizes"
            yield Violation(model, "max", metric, None, limit, problem)
        for where, value in measured.get(model, ()):
            if value > limit:
                problem = f"{value:.15g} is over {limit:.15g}" + (f" on {where}" if str(where) else "")
                yield Violation(model, "max", metric, value, limit, problem)


def _inexact(row: Record) -> Iterator[Violation]:
    for sentence in row["assumptions"]:
        yield Violation(row["model"], "exact", "assumptions", len(row["assumptions"]), 0, sentence)
    costs = (name for name in totals_of("weights", "run") if not TOTALS[name].is_optional)
    if column := next((name for name in costs if row[name] is None), None):
        yield Violation(row["model"], "exact", column, None, None, _unknown(row, column))


def _over_baseline(
    store: Store, selection: Selection, rows: list[Record], growths: Mapping[str, Fraction], ignore_dims: bool
) -> Iterator[Violation]:
    base, *others = rows
    if not others:
        raise GraphstoreError(f"the baseline {base['model']!r} is the only model chosen. Name one to compare with it")
    sized = set() if ignore_dims else set(growths).intersection([*totals_of("run"), ARENA])
    inputs = _input_shapes(store, selection) if sized else {}
    for row in others:
        mismatch = _size_mismatch(row, base, inputs) if sized else None
        for column, growth in growths.items():
            value, before = row[column], base[column]
            limit = None if before is None else math.floor(before * (1 + growth))
            if value is None:
                problem = _unknown(row, column)
            elif limit is None:
                problem = f"the baseline's is {_unknown(base, column)}"
            elif mismatch and column in sized:
                problem, limit = f"cannot be compared: {mismatch}, or pass --ignore-dims", None
            elif value > limit:
                value_text, before_text = _told_apart(column, value, before)
                change = f"{100 * (value - before) / before:+.4g}%" if before else "up"
                problem = f"{value_text} is {change} from {before_text}; {float(100 * growth):+g}% is allowed"
            else:
                continue
            yield Violation(row["model"], "max_growth", column, value, limit, problem)


def _input_shapes(store: Store, selection: Selection) -> dict[str, set[str]]:
    """Caches are left out, since their shapes follow the architecture as much as the workload."""
    query = f"SELECT model, shape FROM (FROM tensors WHERE is_input AND role <> 'cache'){selection.where()}"
    shapes = defaultdict(set)
    for row in records(store, query):
        shapes[row["model"]].add(shape_text(row["shape"]))
    return shapes


def _size_mismatch(row: Record, base: Record, inputs: Mapping[str, set[str]]) -> str | None:
    own, theirs = row["standard_dims"], base["standard_dims"]
    if differing := [name for name in own if theirs.get(name, own[name]) != own[name]]:
        here, there = (dims_text({name: dims[name] for name in differing}) for dims in (own, theirs))
        return f"costed at {here}, the baseline at {there}. Use `graphstore cost --dim`"
    # A size that is fixed in the file is in no `dims`, and shows only in the inputs.
    own, theirs = inputs[row["model"]], inputs[base["model"]]
    if own <= theirs or theirs <= own:
        return None
    here, there = ", ".join(sorted(own - theirs)), ", ".join(sorted(theirs - own))
    return f"its input is {here}, the baseline's {there}. Give both one size"


def _forbidden_ops(store: Store, selection: Selection, allowed: list[str], ignore_folded: bool) -> Iterator[Violation]:
    found = f"unsupported_ops([{', '.join(map(sql_text, allowed))}], {ignore_folded})"
    for row in records(store, f"FROM {found}{selection.where(with_baseline=False)} ORDER BY ALL"):
        count = row["node_count"]
        problem = f"not allowed, in {count:,} {'node' if count == 1 else 'nodes'}"
        yield Violation(row["model"], "allowed_ops", row["missing_op"], count, 0, problem)


def _unknown(row: Record, column: str) -> str:
    if column == ARENA:
        return f"unknown: {row[_NO_ARENA]}"
    if TOTALS[column].is_optional:
        return f"it has none. {TOTALS[column].meaning}"
    bound = total_or_bound(row, column)
    known = "" if bound is None else f" ({readable_text(column, bound)})"
    return f"unknown{known}; `graphstore show` says why"


def _told_apart(column: str, first: int, second: int) -> tuple[str, str]:
    """Rounded, unless that would make two different numbers look the same."""
    rounded = readable_text(column, first), readable_text(column, second)
    return (f"{first:,}", f"{second:,}") if rounded[0] == rounded[1] and first != second else rounded
