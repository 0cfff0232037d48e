"""Runs tasks in this process, on a pool or on a Dask cluster, and gives the results in the tasks' order.

Each worker of the pool has a pipe of its own, so a crash is that of one task. The standard pool shares one pipe: it
cannot tell which task crashed, and it hangs if a worker dies in the middle of a result.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from graphstore.db.exported import Exported
from graphstore.db.rows import ModelRows
from graphstore.errors import GraphstoreError, ModelError, missing_extra
from graphstore.garbage import collector_paused

CRASHED = "it crashed its worker, perhaps for lack of memory. Try it alone, or with fewer --jobs"

_Key = TypeVar("_Key")

# Enough to keep workers busy while a batch is written, and few enough to bound the results that wait.
_GROUPS_AHEAD_PER_WORKER = 32
# Handing a small task over takes as long as doing it, so tasks go in groups of about this much work.
_GROUP_SECONDS = 0.05
_MAX_GROUP = 12
_POINT_BYTES = 1_000

_POLL_SECONDS = 0.1

_CONNECT_SECONDS = 10


@dataclass(slots=True)
class TaskResult:
    rows: ModelRows | None = None
    file_stats: dict[str, str] = field(default_factory=dict)
    exported: Exported = field(default_factory=Exported)
    # For a sweep: one record for each binding, and the flags that the model answers to.
    points: list[dict[str, Any]] = field(default_factory=list)
    unknown_reason: str | None = None
    # Why it stays at a size that its file fixes.
    fixed_reason: str | None = None
    accepted_flags: set[str] = field(default_factory=set)
    error: GraphstoreError | None = None
    seconds: float = 0

    @property
    def size_bytes(self) -> int:
        return (self.rows.size_bytes if self.rows else 0) + len(self.points) * _POINT_BYTES


Task = Callable[[], TaskResult]


@dataclass(frozen=True, slots=True)
class Workers:
    # None means every core.
    jobs: int | None = None
    scheduler: str | None = None


class Runner(Protocol):
    size: int

    def submit(self, tasks: Sequence[Task]) -> Any: ...

    def results(self, ticket: Any) -> list[TaskResult]: ...


def run_in_order(
    tasks: Iterable[tuple[_Key, Task]], count: int, workers: Workers
) -> Generator[tuple[_Key, TaskResult]]:
    """`tasks` is drawn from only as results are taken, so memory stays bounded."""
    jobs = min(count, cores() if workers.jobs is None else workers.jobs)
    if count == 0 or (jobs <= 1 and workers.scheduler is None):
        yield from ((key, _run(task)) for key, task in tasks)
        return
    with _runner(jobs, workers.scheduler) as runner:
        waiting = iter(tasks)
        running: deque[tuple[Sequence[_Key], Any]] = deque()
        ahead, group_size = runner.size * _GROUPS_AHEAD_PER_WORKER, 1
        while True:
            while len(running) < ahead and (group := list(islice(waiting, group_size))):
                running.append(([key for key, _ in group], runner.submit([task for _, task in group])))
                count -= len(group)
            if not running:
                return
            keys, ticket = running.popleft()
            results = runner.results(ticket)
            yield from zip(keys, results)
            # Towards the end, groups shrink so that all workers finish together.
            fitting = int(_GROUP_SECONDS / max(_GROUP_SECONDS / _MAX_GROUP, *(result.seconds for result in results)))
            group_size = max(1, min(fitting, count // (2 * runner.size)))


def _run(task: Task) -> TaskResult:
    # Until the task has returned and its graph is freed, or the first collection would go through all of it.
    with collector_paused():
        return task()


def cores() -> int:
    if multiprocessing.current_process().daemon:
        return 1  # the worker of someone else's pool may start no processes
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _runner(jobs: int, scheduler: str | None) -> Iterator[Runner]:
    if scheduler is not None:
        runner: Cluster | Pool = Cluster(scheduler)
    else:
        runner = Pool(jobs)
    try:
        yield runner
    finally:
        runner.close()


class _Worker:
    def __init__(self) -> None:
        # A fork starts at once, and inherits the rules that the user registered from Python.
        context = (
            multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
        )
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        self.has_crashed = False


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._workers = [_Worker() for _ in range(size)]
        # None tells a sending thread that the pool has closed.
        self._idle: SimpleQueue[_Worker | None] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._senders = ThreadPoolExecutor(size)

    def submit(self, tasks: Sequence[Task]) -> Future[list[TaskResult]]:
        return self._senders.submit(self._deliver, tasks)

    def results(self, ticket: Future[list[TaskResult]]) -> list[TaskResult]:
        while True:
            # Forked from this thread, between writes, so that no database is open.
            for place, worker in enumerate(self._workers):
                if worker.has_crashed:
                    self._workers[place] = _Worker()
                    self._idle.put(self._workers[place])
            if ticket.done() or wait([ticket], _POLL_SECONDS).done:
                return ticket.result()

    def close(self) -> None:
        self._senders.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
            self._idle.put(None)
        self._senders.shutdown()
        for worker in self._workers:
            worker.process.join()
            worker.pipe.close()

    def _deliver(self, tasks: Sequence[Task]) -> list[TaskResult]:
        if (results := self._attempt(tasks)) is not None:
            return results
        # Each again, alone: to find the one at fault, and since a worker may be killed for another's use of memory.
        return [(self._attempt([task]) or [TaskResult(error=ModelError(CRASHED))])[0] for task in tasks]

    def _attempt(self, tasks: Sequence[Task]) -> list[TaskResult] | None:
        if (worker := self._idle.get()) is None:
            self._idle.put(None)
            return None
        try:
            worker.pipe.send(tasks)
            results = worker.pipe.recv()
        except (EOFError, OSError):
            worker.has_crashed = True
            return None
        self._idle.put(worker)
        return results


def _serve(pipe: Connection) -> None:
    """Ctrl-C is the parent's to handle, and a worker must not outlive a parent that was killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    gc.freeze()  # or a collection would copy every page that is shared with the parent
    threading.Thread(target=follow_parent, daemon=True).start()
    try:
        while True:
            pipe.send(list(map(_run, pipe.recv())))
    except (EOFError, OSError):
        os._exit(1)


class Cluster:
    def __init__(self, scheduler: str) -> None:
        try:
            import distributed
        except ImportError:
            raise missing_extra("dask", "--scheduler") from None
        self._killed_worker = distributed.KilledWorker
        try:
            self._client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise GraphstoreError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
        try:
            self._client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError:
            self.close()
            raise GraphstoreError(f"the scheduler has no workers. Start one with `dask worker {scheduler}`") from None
        self.size = max(1, sum(self._client.nthreads().values()))

    def submit(self, tasks: Sequence[Task]) -> list[Any]:
        return [self._client.submit(task, pure=False) for task in tasks]

    def results(self, ticket: list[Any]) -> list[TaskResult]:
        return list(map(self._result, ticket))

    def _result(self, ticket: Any) -> TaskResult:
        try:
            return ticket.result()
        except self._killed_worker:
            return TaskResult(error=ModelError(CRASHED))
        except Exception as error:  # a task never raises, so this is the cluster's own failure
            raise GraphstoreError(
                f"the Dask cluster failed ({error!r}). Check that it is up and that its workers have "
                "this version of graphstore, then run the command again"
            ) from None

    def close(self) -> None:
        self._client.close()


@contextmanager
def guarded_task() -> Iterator[TaskResult]:
    result, began = TaskResult(), time.process_time()
    try:
        with collector_paused():
            yield result
    except GraphstoreError as error:
        result.error = type(error)(str(error))
    except MemoryError:
        result.error = ModelError("there is not enough memory for it. Try fewer --jobs")
    except Exception as error:  # one file must not stop a batch, even through a fault of ours or a plugin's
        # As text, since a traceback cannot be sent to another process.
        result.error = ModelError(
            f"unexpected {type(error).__name__}: {error}. Please report this with the file\n"
            + "".join(traceback.format_tb(error.__traceback__)[1:]).rstrip()
        )
    result.seconds = time.process_time() - began
