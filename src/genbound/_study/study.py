"""`study`: do the runs that are not yet stored, then write the table and the statistics."""

import pickle
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import joblib
from joblib.externals.loky import ProcessPoolExecutor
from tqdm import tqdm

from genbound._analyze.theorems import Theorems
from genbound._base.errors import InputError, argument, check_count, check_delta
from genbound._base.files import PathLike, check_outputs, existing, in_use, output_folder
from genbound._base.notes import Note, assumed
from genbound._base.options import entry_point
from genbound._base.progress import track
from genbound._models.torch.devices import open_device
from genbound._study.result import Run, Study
from genbound._study.settings import digest
from genbound._study.statistics import summarize
from genbound._study.store import RESULT_FILES, Store, check_free, write_result
from genbound._study.tasks import Outcome, PendingRun, StudyPlan, make_plan, named_files

Task = TypeVar("Task")
Done = TypeVar("Done")

_ATTEMPTS = 3
_IDLE_SECONDS = 20  # after which the workers of a killed driver end themselves
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")

_work: Callable[[Any], Any]


def run_locally(
    work: Callable[[Task], Done], tasks: Mapping[str, Task], workers: int
) -> Generator[tuple[str, Done | None], None, None]:
    """Yield each task's key with its outcome, or with `None` if it keeps killing its process.

    `work`, with the data that it holds, is sent once to each process. Each process has a pool to
    itself, so that a crash names its task and disturbs no other.
    """
    # As bytes, so that the processes import torch side by side, and not while each is being fed.
    parcel = pickle.dumps(work)
    waiting = deque(tasks)
    crashes: Counter[str] = Counter()
    pools: set[ProcessPoolExecutor] = set()
    running: dict[Future[Done], tuple[ProcessPoolExecutor, str]] = {}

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


_MOST_WORKERS = 4096
_CRASHED = "Its worker process died each time that it was tried. It may have run out of memory."


@entry_point()
def study(
    file: PathLike,
    *,
    out: PathLike,
    workers: int | None = None,
    scheduler: str | None = None,
    theorems: Theorems | None = None,
    delta: float = 0.05,
    trust: bool = False,
    assume: str | Sequence[str] | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Study:
    """Train or read many networks, measure them, and score each measure against their gaps.

    Args:
        file: The study file, in TOML.
        out: The folder that gets `results.parquet`, `results.csv`, `study.json` and `runs/`. Runs
            that are stored there are not done again. No other file in it is replaced.
        workers: Processes on this machine, of one thread each. By default, one for each core.
        scheduler: The address of a Dask scheduler, whose workers are used instead.
        theorems: Your own bounds by name, as for `analyze`. Each is applied to every run.
        delta: The chance that a bound may fail, for each bound of each run by itself.
        trust: Load checkpoints that can run code.
        assume: Codes of refusals to override, for the data and for every run.
        seed: The seed of runs for which the file names none.
        device: `cpu` or `cuda`, on the workers.

    Raises:
        InputError: The file, the data or an argument is at fault, or the scheduler is lost.
    """
    seed = check_count("seed", seed, 0, 2**64 - 1)
    if workers is not None:
        check_count("workers", workers, 1, _MOST_WORKERS)
    if scheduler is None:
        open_device(device)
    elif workers is not None:
        raise InputError(
            f"Give {argument('workers')} or {argument('scheduler')}, not both: a cluster has its "
            "own workers."
        )
    elif find_spec("distributed") is None:
        raise InputError(
            f"{argument('scheduler')} needs Dask. In genbound's clone: pip install '.[cluster]'"
        )
    path = existing(file)
    check_outputs(*(Path(out, name) for name in RESULT_FILES), inputs=named_files(path))
    plan = make_plan(
        path,
        delta=check_delta(delta),
        trust=trust,
        seed=seed,
        device=str(device),
        theorems=theorems,
        assume=tuple(dict.fromkeys(note.code for note in assumed())),
    )
    overridden = assumed()
    with output_folder(out, named_files(path)) as folder:
        check_free(folder)
        runs, notes = _complete(plan, folder.path, workers, scheduler)
        result = replace(summarize(path.stem, plan, runs, notes), assumed=overridden)
        write_result(folder, result)
    return result


def _complete(
    plan: StudyPlan, out: Path, workers: int | None, scheduler: str | None
) -> tuple[list[Run], list[Note]]:
    """All the plan's runs in order: read from the store, or done now and put there."""
    store = Store(out)
    for path in store.files():
        in_use(path)  # So that no page or table is written over it.
    runs = store.read(plan.tasks)
    pending = {key: task for key, task in plan.tasks.items() if key not in runs}
    unsettled = 0
    if pending:
        with closing(_outcomes(plan, pending, workers, scheduler, out)) as outcomes:
            for key, outcome in track(outcomes, "Runs", len(pending)):
                runs[key], final = outcome or (pending[key].failed(_CRASHED), False)
                if final:
                    store.write(runs[key])
                unsettled += not final

    notes = []
    if unsettled:
        message = f"Failed runs that are tried again when the study is next started: {unsettled:,}."
        notes.append(Note("to-retry", message))
    if others := len(store.ids() - plan.tasks.keys()):
        message = f"Stored runs of other settings, data or code, left out here: {others:,}."
        notes.append(Note("other-runs", message))
    return [runs[key] for key in plan.tasks], notes


def _outcomes(
    plan: StudyPlan,
    tasks: dict[str, PendingRun],
    workers: int | None,
    scheduler: str | None,
    out: Path,
) -> Generator[tuple[str, Outcome | None], None, None]:
    if scheduler is None:
        return run_locally(plan.bench, tasks, workers or joblib.cpu_count())
    from genbound._study.cluster import run_on_cluster

    bench = plan.bench
    name = digest(plan.identity, bench.only, bench.extra, bench.device, str(out.resolve()))
    return run_on_cluster(bench, tasks, scheduler, f"genbound{name[:12]}")
