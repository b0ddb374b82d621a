"""Run tasks on a Dask cluster. Only a study with a scheduler imports this, and so Dask."""

import logging
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker, WorkerPlugin, as_completed, get_worker

from genbound._base.errors import reraise

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")


class _Holder(WorkerPlugin):
    """Carries the work and its data to every worker once, also to those that join later."""

    idempotent = True  # a restarted driver finds it in place

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work


def run_on_cluster(
    work: Callable[[Task], Outcome], tasks: Mapping[str, Task], scheduler: str, name: str
) -> Generator[tuple[str, Outcome | None], None, None]:
    """Yield each task's key with its outcome, or with `None` if it keeps killing its workers.

    `name` stands for `work` on the cluster, so it must change when `work` does.
    """
    with reraise(f"Cannot reach a Dask scheduler at {scheduler}"):
        client = Client(scheduler, set_as_default=False)
    held: dict[Future[Any], str] = {}

    def attempt(keys: list[str], round_: int) -> Iterator[tuple[str, Outcome | None]]:
        labels = [(name, round_, key) for key in keys]
        futures = client.map(_call, [tasks[key] for key in keys], key=labels, holder=name)
        held.update(zip(futures, keys, strict=True))
        for future in as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = None
            key = held.pop(future)
            future.release()  # Dask computes again whatever is still wanted when its worker dies.
            yield key, outcome

    try:
        with reraise("Cannot send the study to the workers, which need genbound installed"):
            client.register_plugin(_Holder(work), name=name)
        with reraise(f"Finished runs are stored, but the cluster at {scheduler} failed"):
            if not client.nthreads():
                print(f"genbound: waiting for workers to join {scheduler}.", file=sys.stderr)
            suspects = []
            for key, outcome in attempt(list(tasks), 0):
                if outcome is None:
                    suspects.append(key)
                else:
                    yield key, outcome
            # Dask also blames the tasks that only waited on a dead worker. So each goes alone.
            for key in suspects:
                yield from attempt([key], 1)
    finally:
        _leave(client, list(held), name)


def _leave(client: Client, submitted: list[Any], name: str) -> None:
    """Free the cluster. Dask logs tracebacks if the scheduler is lost, so it is hushed."""
    log = logging.getLogger("distributed.client")
    was_disabled, log.disabled = log.disabled, True
    try:
        with client, suppress(Exception):
            if client.status == "running":
                client.cancel(submitted)
                client.unregister_worker_plugin(name)
    finally:
        log.disabled = was_disabled


def _call(task: Any, holder: str) -> Any:
    plugin = get_worker().plugins[holder]
    assert isinstance(plugin, _Holder)
    return plugin.work(task)
