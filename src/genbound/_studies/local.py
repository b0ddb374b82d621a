"""Run tasks in processes on this machine, replacing any process that dies."""

import pickle
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from typing import Any, TypeVar

from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

_ATTEMPTS = 3
_IDLE_SECONDS = 20  # after which the workers of a killed driver end themselves
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")

_work: Callable[[Any], Any]


def run_locally(
    work: Callable[[Task], Outcome], tasks: Mapping[str, Task], workers: int
) -> Generator[tuple[str, Outcome | None], None, None]:
    """Yield each task's key with its outcome, or with `None` if it keeps killing its process.

    `work`, with the data that it holds, is sent once to each process. Each process has a pool to
    itself, so that a crash names its task and disturbs no other.
    """
    # As bytes, so that the processes import torch side by side, and not while each is being fed.
    parcel = pickle.dumps(work)
    waiting = deque(tasks)
    crashes: Counter[str] = Counter()
    pools: set[ProcessPoolExecutor] = set()
    running: dict[Future[Outcome], tuple[ProcessPoolExecutor, str]] = {}

    def start() -> ProcessPoolExecutor:
        pool = ProcessPoolExecutor(
            1, timeout=_IDLE_SECONDS, env=_ONE_THREAD, initializer=_receive, initargs=(parcel,)
        )
        pools.add(pool)
        return pool

    def feed(pool: ProcessPoolExecutor) -> None:
        if not waiting:
            return
        key = waiting.popleft()
        try:
            future = pool.submit(_call, tasks[key])
        except BrokenExecutor:
            pools.remove(pool)
            pool.shutdown(kill_workers=True)
            pool = start()
            future = pool.submit(_call, tasks[key])
        running[future] = pool, key

    try:
        for _ in range(min(workers, len(tasks))):
            feed(start())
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
                feed(pool)
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)


def _receive(parcel: bytes) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver, which ends us
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process leaks.
    _work = pickle.loads(parcel)


def _call(task: Any) -> Any:
    return _work(task)
