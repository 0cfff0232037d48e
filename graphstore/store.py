"""`Store`: everything that can be done with a database. Heavy modules are imported where they are used."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphstore.db import catalog, statement
from graphstore.db.calibrations import Run
from graphstore.db.catalog import EVERY_MODEL, among
from graphstore.db.connection import DEFAULT_WAIT_SECONDS, Database
from graphstore.db.statement import Parameters, RowStream
from graphstore.errors import GraphstoreError, ModelError, some_names

if TYPE_CHECKING:
    import sqlalchemy

    from graphstore.db.result import Result
    from graphstore.diff import Diff
    from graphstore.ir.graph import Graph
    from graphstore.pipeline.measure import Imported
    from graphstore.pipeline.offload import Offload
    from graphstore.pipeline.outcomes import Outcome, Progress
    from graphstore.pipeline.plan import MemoryPlan
    from graphstore.pipeline.profile import ProfileMatch

PathLike = str | os.PathLike[str]
Names = str | Iterable[str]
_NODES_LOADED_AT_ONCE = 100_000


class Store:
    """A database of models. It holds the file only during a call, so there is nothing to close.

    `path` defaults to $GRAPHSTORE_DB, else ./graphstore.duckdb. If another process has the file, a call
    tells `notify` and waits for up to `wait_seconds`. `notify` also hears of an upgrade and of other warnings.

    A method that takes `models` covers all of them by default, and none if it is given an empty list.
    """

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        wait_seconds: float = DEFAULT_WAIT_SECONDS,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        self.path = Path(path or os.environ.get("GRAPHSTORE_DB") or "graphstore.duckdb").expanduser()
        self._database = Database(self.path, wait_seconds, notify)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def ingest(
        self,
        paths: PathLike | Iterable[PathLike],
        *,
        name: str | None = None,
        tags: Names = (),
        dims: Mapping[str, int] | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        dtype: str | None = None,
        trace: bool = False,
        inputs: Names = (),
        replace: bool = False,
        jobs: int | None = None,
        scheduler: str | None = None,
        progress: Progress | None = None,
        keep_outcomes: bool = True,
    ) -> list[Outcome]:
        """Reads, costs and stores files, folders and hf:// addresses.

        With `trace`, a config is built by transformers and traced with torch. For StableHLO, `inputs` are the
        arguments that are inputs, by name or position.
        If some fail, the rest are stored and BatchError is raised at the end.
        Without `keep_outcomes` only `progress` is told of each file, and memory does not grow with their number.
        """
        from graphstore.pipeline.batch import sizes_from
        from graphstore.pipeline.discover import find_candidates
        from graphstore.pipeline.ingest import ingest_files, placement_from, read_options_from
        from graphstore.pipeline.workers import Workers

        with self._keeping_variants(jobs) if self._database.exists() else nullcontext():
            return ingest_files(
                self._database,
                find_candidates([paths] if isinstance(paths, str | os.PathLike) else paths),
                placement_from(name, tags, replace),
                sizes_from(dims, input_shapes),
                read_options_from(dtype, trace, _listed(inputs)),
                Workers(jobs, scheduler),
                progress,
                keep_outcomes,
            )

    def add(
        self,
        graph: Graph,
        *,
        name: str | None = None,
        tags: Names = (),
        dims: Mapping[str, int] | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        replace: bool = False,
    ) -> Outcome:
        """Costs and stores a graph from `GraphBuilder` or `load`, by default under the graph's own name."""
        from graphstore.ir.graph import Graph
        from graphstore.pipeline.batch import sizes_from
        from graphstore.pipeline.ingest import add_graph, placement_from

        if not isinstance(graph, Graph):
            raise ModelError(f"add() takes a Graph, such as GraphBuilder.build() gives, not a {type(graph).__name__}")
        placement = placement_from(graph.name if name is None else name, tags, replace)
        with self._keeping_variants():
            return add_graph(self._database, graph, placement, sizes_from(dims, input_shapes))

    def ingest_torch(
        self,
        module: Any,
        example_inputs: Any,
        *,
        name: str | None = None,
        example_kwargs: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        tags: Names = (),
        dims: Mapping[str, int] | None = None,
        replace: bool = False,
    ) -> Outcome:
        """Traces a torch module with `torch.export` and stores it. It may be on the meta device."""
        from graphstore.formats.torch_module import graph_of_module

        graph = graph_of_module(module, example_inputs, example_kwargs, dynamic_shapes)
        return self.add(graph, name=name, tags=tags, dims=dims, replace=replace)

    def load(self, model: str) -> Graph:
        """A stored model's graph, rebuilt from its rows."""
        from graphstore.db.rows import fetch_models

        with self._database.reading() as connection:
            model_id = catalog.model_id_of(connection, model)
            return fetch_models(connection, [model_id])[model_id].to_graph()

    def _load_each(self, models: Sequence[str]) -> Iterator[tuple[str, Graph]]:
        """For an export."""
        from graphstore.db.exported import metadata_of
        from graphstore.db.rows import fetch_models

        with self._database.reading() as connection:
            names = {model_id: name for name, model_id in catalog.select_models(connection, models).items()}
            groups = catalog.id_groups(connection, among(names), _NODES_LOADED_AT_ONCE)
        for group in groups:
            with self._database.reading() as connection:
                stored = fetch_models(connection, group)
                carried = metadata_of(connection, {i: model.model["base_model"] for i, model in stored.items()})
            for model_id, model in stored.items():
                graph = model.to_graph()
                graph.metadata |= carried.get(model_id, {})
                yield names[model_id], graph

    def cost(
        self,
        models: Names = EVERY_MODEL,
        *,
        tags: Names = (),
        dims: Mapping[str, int] | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        jobs: int | None = None,
        scheduler: str | None = None,
        progress: Progress | None = None,
    ) -> list[Outcome]:
        """Fills the cost columns again from stored rows. Dimensions that are not given keep their sizes."""
        from graphstore.pipeline.batch import sizes_from
        from graphstore.pipeline.recost import cost_models
        from graphstore.pipeline.workers import Workers

        sizes = sizes_from(dims, input_shapes)
        return cost_models(self._database, self._ids(models, tags), sizes, Workers(jobs, scheduler), progress)

    def sweep(
        self,
        models: Names = EVERY_MODEL,
        *,
        dims: Mapping[str, int | Sequence[int]],
        tags: Names = (),
        jobs: int | None = None,
        scheduler: str | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Totals at every combination of sizes, also kept in table `sweeps`. `nodes` stays as it is."""
        from graphstore.db.result import Result
        from graphstore.pipeline.recost import sweep_models
        from graphstore.pipeline.workers import Workers

        return Result(sweep_models(self._database, self._ids(models, tags), dims, Workers(jobs, scheduler), progress))

    def derive(
        self,
        models: Names = EVERY_MODEL,
        label: str = "",
        *,
        tags: Names = (),
        serving: bool = False,
        tensor_parallel: int | None = None,
        expert_parallel: int | None = None,
        pipeline_parallel: int | None = None,
        weights: str | None = None,
        group_size: int | None = None,
        keep: Names = (),
        quantize: Names = (),
        activations: str | None = None,
        kv: str | None = None,
        train: bool = False,
        loss: str | None = None,
        lora: int | None = None,
        lora_targets: Names = (),
        optimizer: str | None = None,
        master_weights: str | None = None,
        gradients: str | None = None,
        checkpoint: bool = False,
        freeze: Names = (),
        micro_batches: int | None = None,
        data_parallel: int | None = None,
        zero: int | None = None,
        fuse: bool = False,
        jobs: int | None = None,
        scheduler: str | None = None,
        progress: Progress | None = None,
    ) -> list[Outcome]:
        """Stores MODEL@LABEL for each model: that model as a runtime would run it.

        The arguments from `serving` to `fuse` are the flags of `graphstore derive`.
        A model to which no step applies is passed over. A variant is a base only where it is named.
        """
        given = dict(locals())
        from graphstore.pipeline.derive import derive_models
        from graphstore.pipeline.workers import Workers
        from graphstore.rewrites import Recipe

        recipe = Recipe(**{field.name: given[field.name] for field in fields(Recipe)})
        ids, are_named = self._ids(models, tags), models is not EVERY_MODEL
        return derive_models(self._database, ids, are_named, label, recipe, Workers(jobs, scheduler), progress)

    def fit(
        self,
        models: Names = EVERY_MODEL,
        *,
        solve: str | None = None,
        device: Names | None = None,
        capacity: int | None = None,
        reserve: int | str | None = None,
        runtime: str | None = None,
        weights_elsewhere: bool = False,
        dims: Mapping[str, int] | None = None,
        tags: Names = (),
        jobs: int | None = None,
    ) -> Result:
        """For each model and device, the largest size of the dimension `solve` (by default, batch) that fits.

        Give devices, or a `capacity` in bytes. `overhead_bytes` is what the `runtime` keeps back ("none" keeps
        nothing), plus `reserve`: bytes, or a share such as "10%". The size is in a column of that dimension's name,
        and is NULL where nothing fits; `excess_bytes` then says by how much.
        """
        from graphstore.pipeline.fit import Question, fit_models
        from graphstore.pipeline.workers import Workers

        question, devices = Question(solve, dims, runtime, weights_elsewhere), [] if device is None else _listed(device)
        return fit_models(self._database, self._ids(models, tags), question, devices, capacity, reserve, Workers(jobs))

    def throughput(
        self,
        models: Names = EVERY_MODEL,
        *,
        device: Names,
        prompt: int = 1024,
        generate: int = 256,
        batch: int | Sequence[int] = 1,
        runtime: str | None = None,
        ceiling: bool = False,
        tags: Names = (),
        jobs: int | None = None,
    ) -> Result:
        """A server's predicted times, with 80% intervals, for each decoder, device and number of requests in flight.

        `runtime` is vllm (the default), sglang or trtllm. `ceiling` gives roofline times for one whole batch instead.
        """
        from graphstore.pipeline.throughput import Traffic, estimate_throughput
        from graphstore.pipeline.workers import Workers

        traffic = Traffic(prompt, generate, list(batch) if isinstance(batch, Iterable) else [batch])
        ids = self._ids(models, tags)
        return estimate_throughput(self._database, ids, _listed(device), traffic, runtime, ceiling, Workers(jobs))

    def size(
        self,
        model: str,
        *,
        device: Names,
        users: int = 1,
        prompt: int = 1024,
        generate: int = 256,
        first_token_ms: float | None = None,
        next_token_ms: float | None = None,
        runtime: str | None = None,
        weights: Names = (),
        kv: Names = (),
        price: Mapping[str, float] | None = None,
        max_cards: int = 64,
        every: bool = False,
        train: bool = False,
        cards: int | None = None,
        global_batch: int | None = None,
        dims: Mapping[str, int] | None = None,
        jobs: int | None = None,
    ) -> Result:
        """The devices, precisions and layouts that serve `users` in time: the fewest cards first, or the cheapest.

        `price` is of one card of each device. If none meets the targets, the rows are the nearest, each with its
        `shortfall`; `every` gives all that were tried, each with the `curve` of its rates at other batches.
        With `train`, the rows are the layouts that train on `cards`.
        """
        from graphstore.pipeline.serving import devices_named
        from graphstore.pipeline.size import Choices, Targets, size_deployment
        from graphstore.pipeline.size_training import size_training
        from graphstore.pipeline.workers import Workers

        (model_id,) = self._ids([model], ())
        if train:
            if users != 1 or any([first_token_ms, next_token_ms, runtime, weights, kv, price]):
                raise GraphstoreError("--train takes only --device, --cards, --global-batch and --dim")
            devices = devices_named(self._database, _listed(device))
            return size_training(self._database, model_id, devices, cards, global_batch, dims or {}, Workers(jobs))
        if cards is not None or global_batch is not None or dims:
            raise GraphstoreError("--cards, --global-batch and --dim need --train. For serving, see --max-cards")
        targets = Targets(users, prompt, generate, first_token_ms, next_token_ms, max_cards)
        choices = Choices(_listed(device), runtime, _listed(weights), _listed(kv), price or {})
        return size_deployment(self._database, model_id, targets, choices, every)

    def measure_import(
        self,
        path: PathLike,
        *,
        device: str | None = None,
        runtime: str | None = None,
        by: Names = (),
        columns: Mapping[str, str] | None = None,
        decimal: str | None = None,
        model: str | None = None,
    ) -> Imported:
        """Stores the results in a CSV, JSON or Parquet file as `measurements`.

        `by` names the columns that are settings, and `columns` has our name for each of theirs that differs.
        `model` is the stored one that a result of `vllm bench serve` is about.
        """
        from graphstore.formats.results_table import read_results
        from graphstore.pipeline.measure import import_results

        table = read_results(Path(path).expanduser(), columns or {}, decimal, model)
        return import_results(self._database, table, device, runtime, _listed(by))

    def measure_run(
        self,
        models: Names = EVERY_MODEL,
        *,
        device: str,
        tags: Names = (),
        dims: Mapping[str, int] | None = None,
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> list[Outcome]:
        """Times ONNX models on this machine with ONNX Runtime, and stores the medians as those of `device`."""
        from graphstore.pipeline.batch import sizes_from
        from graphstore.pipeline.measure import run_models

        return run_models(self._database, self._ids(models, tags), device, sizes_from(dims, None), threads, progress)

    def calibrate(
        self,
        *,
        device: str | None = None,
        runtime: str | None = None,
        settings: Mapping[str, object] | None = None,
        jobs: int | None = None,
    ) -> Result:
        """Fits the time of kernels to the stored latencies: of each device, runtime and settings, or of those given.

        Times to the first and the next token adjust what `throughput` and `size` predict for that server.
        A row has the error on models left out of the fit, the worst of them, and what to measure next.
        """
        from graphstore.pipeline.calibrate_servers import calibrate_all
        from graphstore.pipeline.workers import Workers

        return calibrate_all(self._database, Run(device, runtime, settings), Workers(jobs))

    def predict(
        self,
        models: Names = EVERY_MODEL,
        *,
        device: str,
        runtime: str | None = None,
        settings: Mapping[str, object] | None = None,
        dims: Mapping[str, int] | None = None,
        tags: Names = (),
        jobs: int | None = None,
    ) -> Result:
        """The rows of `predicted_totals`, at `dims`: one for each model and each calibration that is asked for."""
        from graphstore.pipeline.batch import sizes_from
        from graphstore.pipeline.predict import predict_models
        from graphstore.pipeline.workers import Workers

        run, sizes = Run(device, runtime, settings), sizes_from(dims, None)
        return predict_models(self._database, self._ids(models, tags), run, sizes, Workers(jobs))

    def sql(
        self,
        query: str,
        parameters: Parameters = None,
        *,
        timeout: float | None = None,
        max_memory: int | str | None = None,
        max_rows: int | None = None,
    ) -> Result:
        """Runs read-only SQL, with `?` or `$name` for parameters.

        Past a limit it raises QueryError. `timeout` is in seconds; `max_memory` is bytes, or text such as "2GB".
        """
        from graphstore.db.result import Result

        limits, database = self._limits(timeout, max_rows), self._database.within(statement.memory_text(max_memory))
        with database.reading() as connection, self._fusing(connection, query), statement.query_errors(connection):
            return Result(statement.arrow_table_of(connection, query, parameters, limits))

    @contextmanager
    def stream(
        self,
        query: str,
        parameters: Parameters = None,
        *,
        timeout: float | None = None,
        max_memory: int | str | None = None,
        max_rows: int | None = None,
    ) -> Iterator[RowStream]:
        """Like `sql`, for a result too large to hold. Writers wait until the block ends."""
        limits, database = self._limits(timeout, max_rows), self._database.within(statement.memory_text(max_memory))
        with (
            database.reading(shared=False) as connection,
            self._fusing(connection, query),
            statement.query_errors(connection),
        ):
            yield RowStream(connection, query, parameters, limits)

    @contextmanager
    def snapshot(self) -> Iterator[Store]:
        """Reads inside the block share one connection and see one state. Writers wait until it ends."""
        with self._database.content():
            yield self

    def engine(self) -> sqlalchemy.Engine:
        """A read-only engine, for `pandas.read_sql` and `select()`. Writers wait while a connection is open.

        `graphstore.metadata` has the tables; a view is reflected with `autoload_with`.
        """
        from graphstore.db.engine import engine_of

        return engine_of(self._database)

    def query(self, name: str, /, *arguments: Any, **named: Any) -> Result:
        """Runs a view or macro of the SQL library."""
        from graphstore.db.definitions import bind_arguments, find_definition, library_call

        definition = find_definition(name)
        given = bind_arguments(definition, arguments, named)
        with self._database.reading() as connection:
            if given.get("model") is not None:
                catalog.model_id_of(connection, str(given["model"]))  # unlike the macro, it offers near names
            return self.sql(*library_call(definition, given))

    def match(
        self,
        pattern: str,
        models: Names = EVERY_MODEL,
        *,
        tags: Names = (),
        where: str | None = None,
        through_views: bool = False,
        count: bool = False,
        variants: bool = True,
    ) -> Result:
        """A row for each match of a pattern such as "(c:Conv)->(a:Relu|Clip)", the costliest first.

        `where` is SQL over the variables' columns of `nodes`. With `count`, a row is a model that has matches.
        """
        with self.snapshot():
            query = self.match_sql(
                pattern, models, tags=tags, where=where, through_views=through_views, count=count, variants=variants
            )
            return self.sql(query)

    def match_sql(
        self,
        pattern: str,
        models: Names = EVERY_MODEL,
        *,
        tags: Names = (),
        where: str | None = None,
        through_views: bool = False,
        count: bool = False,
        variants: bool = True,
    ) -> str:
        """The one statement that `match` runs, for any client or as a subquery."""
        from graphstore.db import patterns

        parsed, names, tags = patterns.parse(pattern), None if models is EVERY_MODEL else _listed(models), _listed(tags)
        with self._database.reading() as connection:
            patterns.check_labels(connection, parsed)
            if names or tags:
                catalog.select_models(connection, names or (), tags)  # it names what is not found
        chosen = patterns.models_condition(names, tags, variants)
        return patterns.compile_pattern(parsed, chosen, where, through_views, count)

    def summary(self, models: Names = EVERY_MODEL, *, tags: Names = ()) -> Result:
        """Rows of `model_summary`: of the named models in the order given, else of all."""
        with self.snapshot():
            ids = None if models is EVERY_MODEL and not tags else self._ids(models, tags)
            order = f"list_position({ids}, model_id)" if ids and models is not EVERY_MODEL else "model"
            return self.sql(f"FROM model_summary WHERE {'true' if ids is None else among(ids)} ORDER BY {order}")

    def schema(self) -> Result:
        """Every column of every public table and view, and every macro, each with its description."""
        from graphstore.db.library import describe_schema

        return describe_schema()

    def diff(self, before: str, after: str) -> Diff:
        """Compares two models by structure, so that names do not matter."""
        from graphstore.diff import diff_models

        with self._database.reading() as connection:
            return diff_models(connection, before, after)

    def profile(
        self, model: str, path: PathLike, *, device: str | None = None, runtime: str = "onnxruntime"
    ) -> ProfileMatch:
        """Keeps an ONNX Runtime profile in `profiles`, and fills `execution_time_us`, `device` and `exec_order`."""
        from graphstore.pipeline.profile import attach_profile

        return attach_profile(self._database, model, Path(path), Run(device, runtime))

    def memory_plan(
        self, model: str, *, runtime: str | None = None, alignment: int = 1, save: bool = False
    ) -> MemoryPlan:
        """An offset in one arena for each buffer, as `runtime` ("tflm" or "ideal") would place it.

        By default a TFLite file that TFLite Micro can run gets tflm. `save` keeps the plan in the tables `plans` and
        `plan_offsets`.
        """
        from graphstore.pipeline.plan import plan_memory, save_plan

        with self._database.writing(create=False) if save else self._database.reading() as connection:
            return (save_plan if save else plan_memory)(connection, model, alignment, runtime)

    def offload(self, model: str, *, target: PathLike) -> Offload:
        """Which kernels a target takes, why each other one stays on the CPU, and the bytes that cross.

        `target` is a shipped name or a TOML file.
        """
        from graphstore.pipeline.offload import offload_model

        with self._database.reading() as connection:
            return offload_model(connection, model, target)

    def set_device(
        self,
        device: str,
        *,
        peak_flops_per_second: Mapping[str, float],
        memory_bytes_per_second: float,
        capacity_bytes: int | None = None,
        source: str | None = None,
        vector_flops_per_second: Mapping[str, float] | None = None,
        link_bytes_per_second: float | None = None,
        cards_per_node: int | None = None,
        network_bytes_per_second: float | None = None,
    ) -> None:
        """Adds or replaces hardware for roofline estimates.

        The peak, and the vector rate for element-wise work, are given for each dtype. A link's rate is one way.
        So is the network's, which is one card's share of what joins nodes of `cards_per_node`.
        """
        from graphstore.db.devices import Device, set_device

        figures = Device(
            device, peak_flops_per_second, memory_bytes_per_second, capacity_bytes, source,
            vector_flops_per_second or {}, link_bytes_per_second, cards_per_node, network_bytes_per_second,
        )  # fmt: skip
        with self._database.writing() as connection:
            set_device(connection, figures)

    def remove_device(self, device: str) -> None:
        from graphstore.db.devices import remove_device

        with self._database.writing(create=False) as connection:
            remove_device(connection, device)

    def tag(self, models: Names, *, add: Names = (), remove: Names = ()) -> dict[str, list[str]]:
        """Returns each model's tags afterwards."""
        from graphstore.db.catalog import labels_from

        added = labels_from(add, "a tag")
        with self._database.writing(create=False) as connection:
            ids = catalog.select_models(connection, _listed(models))
            return {name: catalog.change_tags(connection, i, added, _listed(remove)) for name, i in ids.items()}

    def remove(self, models: Names) -> None:
        """Removes all of the named models or, if one is not found, none. Their variants and measurements go too."""
        from graphstore.db.lineage import release_variants

        with self._database.writing(create=False) as connection:
            ids = catalog.select_models(connection, _listed(models))
            release_variants(connection, ids.values())
            query = (
                "SELECT model, model_id FROM models WHERE list_contains($1, base_model) AND model NOT IN $1 ORDER BY 1"
            )
            variants = dict(connection.execute(query, [list(ids)]).fetchall()) if ids else {}
            removed = [*ids.values(), *variants.values()]
            ((measured,),) = connection.execute(f"SELECT count(*) FROM measurements WHERE {among(removed)}").fetchall()
            catalog.remove_models(connection, removed)
        if measured:
            self._database.notify(f"measurements removed with them: {measured:,}")
        if variants:
            self._database.notify(f"removed with their base: {some_names(list(variants))}")

    def merge(self, other: PathLike, *, replace: bool = False, progress: Progress | None = None) -> list[Outcome]:
        """Copies in another database's models. One whose name is taken becomes OTHER/NAME, unless `replace`."""
        from graphstore.pipeline.merge import merge_database

        with self._keeping_variants():
            return merge_database(self._database, Path(other).expanduser(), replace, progress)

    def backup(self, path: PathLike, *, replace: bool = False) -> Path:
        """Makes a consistent copy in one file, and returns its path. Writers wait; other readers do not."""
        from graphstore.db.maintenance import backup

        backup(self._database, target := Path(path).expanduser(), replace)
        return target

    def compact(self) -> tuple[int, int]:
        """Gives free space back. Returns the file's bytes before and after."""
        from graphstore.db.maintenance import compact

        return compact(self._database)

    def doctor(self) -> Result:
        """A row for each broken invariant of each model; none if the database is sound.

        Numbers from older cost rules are no damage, and are told to `notify`.
        """
        from graphstore.db.maintenance import violations_query
        from graphstore.db.result import ID, TEXT, result_of
        from graphstore.pipeline.derive import variant_defects

        with self._database.reading() as connection:
            problems = self.sql(violations_query()).rows
            outdated = connection.execute(catalog.outdated_query()).fetchall()
        if outdated:
            self._database.notify(f"Warning: {catalog.outdated_note([name for (name,) in outdated])}")
        # Rows that are not whole cannot be read as a graph.
        problems = problems or variant_defects(self._database)
        return result_of(problems, model=TEXT, problem=TEXT, row_count=ID)

    @contextmanager
    def _keeping_variants(self, jobs: int | None = None) -> Iterator[None]:
        """Around whatever may replace a base. In a batch that partly fails, the rest are stored too."""
        from graphstore.pipeline.derive import refresh_variants
        from graphstore.pipeline.outcomes import BatchError
        from graphstore.pipeline.workers import Workers

        try:
            yield
        except BatchError:
            refresh_variants(self._database, Workers(jobs))
            raise
        refresh_variants(self._database, Workers(jobs))

    def _fusing(self, connection: Any, query: str) -> AbstractContextManager[None]:
        if "fusion_candidates" not in str(query).lower():
            return nullcontext()
        from graphstore.pipeline.fusing import fusing_on_demand

        return fusing_on_demand(self._database, connection)

    def _limits(self, timeout: float | None, max_rows: int | None) -> statement.Limits:
        return statement.Limits(timeout, max_rows)

    def _ids(self, models: Names, tags: Names) -> list[int]:
        names = models if models is EVERY_MODEL else _listed(models)
        with self._database.reading() as connection:
            return list(catalog.select_models(connection, names, _listed(tags)).values())


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
