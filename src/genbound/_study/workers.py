"""Doing tasks in processes on this machine, or on a Dask cluster.

Both ways yield each task's key with its outcome, or with `None` if it keeps killing its worker.
`work`, with the data that it holds, is sent once to each worker.
"""

import logging
import pickle
import signal
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

from genbound._base.errors import reraise

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

_ATTEMPTS = 3
_IDLE_SECONDS = 20  # After this long, the workers of a killed driver end themselves.
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")

_work: Callable[[Any], Any]


def run_locally(
    work: Callable[[Task], Outcome], tasks: Mapping[str, Task], workers: int
) -> Generator[tuple[str, Outcome | None], None, None]:
    """Each process has a pool to itself, so that a crash names its task and disturbs no other."""
    # As bytes, so that the processes import torch side by side, and not while each is being fed.
    parcel = pickle.dumps(work) if tasks else b""
    waiting, crashes = deque(tasks), Counter[str]()
    running: dict[Future[Outcome], tuple[ProcessPoolExecutor, str]] = {}

    def new_pool() -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(
            1, timeout=_IDLE_SECONDS, env=_ONE_THREAD, initializer=_receive, initargs=(parcel,)
        )
        pools.callback(pool.shutdown, kill_workers=True)
        return pool

    def submit(pool: ProcessPoolExecutor, key: str) -> None:
        try:
            running[pool.submit(_call_locally, tasks[key])] = pool, key
        except BrokenExecutor:
            submit(new_pool(), key)

    with ExitStack() as pools:
        for _ in range(min(workers, len(tasks))):
            submit(new_pool(), waiting.popleft())
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                pool, key = running.pop(future)
                if not isinstance(future.exception(), BrokenExecutor):
                    yield key, future.result()
                elif crashes[key] + 1 < _ATTEMPTS:
                    crashes[key] += 1
                    waiting.appendleft(key)
                else:
                    yield key, None
                if waiting:
                    submit(pool, waiting.popleft())


def _receive(parcel: bytes) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver, which ends us
    tqdm.set_lock(threading.RLock())  # A killed process would leak tqdm's own semaphore.
    _work = pickle.loads(parcel)


def _call_locally(task: Any) -> Any:
    return _work(task)


def run_on_cluster(
    work: Callable[[Task], Outcome], tasks: Mapping[str, Task], scheduler: str, name: str
) -> Generator[tuple[str, Outcome | None], None, None]:
    """`name` stands for `work` on the cluster, so it must change when `work` does."""
    with reraise("A scheduler needs Dask, so run pip install '.[cluster]' in genbound's clone"):
        from distributed import Client, KilledWorker, WorkerPlugin, as_completed

    class Holder(WorkerPlugin):
        """Carries the work to every worker, also to those that join later."""

        idempotent = True  # A restarted driver finds it in place.

        def __init__(self, work: Callable[[Task], Outcome]) -> None:
            self.work = work

    with reraise(f"Cannot reach a Dask scheduler at {scheduler}"):
        client = Client(scheduler, set_as_default=False)

    def attempt(keys: list[str], round_: int) -> Iterator[tuple[str, Outcome | None]]:
        labels = [(name, round_, key) for key in keys]
        futures = client.map(_call_on_cluster, [tasks[x] for x in keys], key=labels, holder=name)
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = None
            future.release()  # Dask computes again whatever is still wanted when its worker dies.
            yield future.key[-1], outcome

    try:
        with reraise("Cannot send the study to the workers, which need genbound installed"):
            client.register_plugin(Holder(work), name=name)
        with reraise(f"Finished runs are stored, but the cluster at {scheduler} failed"):
            if not client.nthreads():
                print(f"genbound: waiting for workers to join {scheduler}.", file=sys.stderr)
            suspects = []
            for key, outcome in attempt(list(tasks), 0):
                if outcome is None:
                    suspects.append(key)
                else:
                    yield key, outcome
            # Dask also blames the tasks that only waited on a dead worker. So each is run alone.
            for key in suspects:
                yield from attempt([key], 1)
    finally:
        _leave(client, name)


def _leave(client: Any, name: str) -> None:
    """Close the client, which drops its tasks. Dask's tracebacks for a lost scheduler are muted."""
    log = logging.getLogger("distributed.client")
    was_disabled, log.disabled = log.disabled, True
    try:
        with client, suppress(Exception):
            if client.status == "running":
                client.unregister_worker_plugin(name)
    finally:
        log.disabled = was_disabled


def _call_on_cluster(task: Any, holder: str) -> Any:
    from distributed import get_worker

    plugin: Any = get_worker().plugins[holder]
    return plugin.work(task)
