"""Real worker processes, local and under Dask, killed in the middle of a study.

The study has a measure of its own that calls the test on a loopback socket and waits for an
answer. So the test knows which process is in which run, and nothing depends on timing.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import pandas as pd
import pytest

import genbound
from genbound._study.workers import run_locally, run_on_cluster
from tests.studies.conftest import DATA, run_in_this_process, stored_runs, write_data

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it kills processes by POSIX signals")

PATIENCE = 300
RUNS = 4
STUDY = """
[grid]
arch = ["mlp:200", "mlp:8,8"]
epochs = 3
seed = [0, 1]
[measures]
extra = "gate.py:gate"
draws = 2
"""
GATE = """
import os, socket

def gate(weights):
    mark = float(weights[0].sum())
    if "GATE_PORT" in os.environ:
        with socket.create_connection(("127.0.0.1", int(os.environ["GATE_PORT"]))) as line:
            line.sendall(f"{os.getpid()} {mark!r}\\n".encode())
            line.recv(1)
    return mark
"""
SCHEDULER = """
import asyncio
from distributed import Scheduler

async def main():
    async with Scheduler(
        host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0"
    ) as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()

asyncio.run(main())
"""
WORKER = """
import asyncio, sys
from distributed import Worker

async def main():
    async with Worker(
        sys.argv[1], host="127.0.0.1", nthreads=1, dashboard=False, dashboard_address="127.0.0.1:0"
    ) as worker:
        print("joined", flush=True)
        await worker.finished()

asyncio.run(main())
"""


class Call(NamedTuple):
    """A run that waits at the gate."""

    pid: int
    mark: float
    line: socket.socket

    def release(self):
        self.line.close()


class Harness:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.out = folder, stack, folder / "out"
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.listener.settimeout(PATIENCE)
        self.environment = os.environ | {
            "GATE_PORT": str(self.listener.getsockname()[1]),
            "DASK_TEMPORARY_DIRECTORY": str(folder),
        }

    def python(self, *arguments, **keywords):
        @contextmanager
        def owned():
            command = [sys.executable, *map(str, arguments)]
            options = {"env": self.environment, "stdout": subprocess.PIPE, "text": True}
            # A background job ignores Ctrl-C, and would hand that on to its children.
            options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
            with subprocess.Popen(command, start_new_session=True, **options, **keywords) as child:
                try:
                    yield child
                finally:
                    if child.poll() is None:
                        os.killpg(child.pid, signal.SIGKILL)

        return self.stack.enter_context(owned())

    def driver(self, path, *options, **keywords):
        return self.python("-m", "genbound", "study", path, "--out", self.out, *options, **keywords)

    def call(self):
        line = self.stack.enter_context(self.listener.accept()[0])
        with line.makefile() as stream:
            pid, mark = stream.readline().split()
        return Call(int(pid), float(mark), line)

    def stored(self, count):
        """The marks of the stored runs, once there are `count`. No event tells of a new file."""
        deadline = time.monotonic() + PATIENCE
        while len(stored_runs(self.out)) < count and time.monotonic() < deadline:
            time.sleep(0.05)
        return {run.measures["gate"] for run in stored_runs(self.out)}


@pytest.fixture
def harness(tmp_path):
    with ExitStack() as stack:
        yield Harness(tmp_path, stack)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The study file, and the results of an undisturbed run of it in this process."""
    folder = tmp_path_factory.mktemp("reference")
    write_data(folder)
    (folder / "gate.py").write_text(GATE)
    (folder / "study.toml").write_text(DATA + STUDY)
    with pytest.MonkeyPatch.context() as patch:
        run_in_this_process(patch)
        result = genbound.study(folder / "study.toml", out=folder / "out")
    assert [run.status for run in result.runs] == ["done"] * RUNS
    return folder / "study.toml", folder / "out"


def assert_same_results(ours, theirs):
    tables = (pd.read_parquet(out / "results.parquet") for out in (ours, theirs))
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    for name in ("results.csv", "study.json"):
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()


def test_dask_survives_a_killed_worker_and_a_killed_driver(harness, reference):
    pytest.importorskip("distributed", reason="the extra `cluster` is not installed")
    path, expected = reference
    harness.environment["OMP_NUM_THREADS"] = "2"  # The runs must hold themselves to one.
    address = harness.python("-c", SCHEDULER).stdout.readline().strip()
    workers = [harness.python("-c", WORKER, address) for _ in range(2)]
    assert [worker.stdout.readline() for worker in workers] == ["joined\n"] * 2

    driver = harness.driver(path, "--scheduler", address)
    doomed, survivor = harness.call(), harness.call()
    assert {doomed.pid, survivor.pid} == {worker.pid for worker in workers}
    os.kill(doomed.pid, signal.SIGKILL)
    survivor.release()
    second = harness.call()
    second.release()
    held = harness.call()
    finished = harness.stored(2)
    assert finished == {survivor.mark, second.mark}
    driver.kill()
    driver.wait()
    held.release()

    def restart():
        try:
            genbound.study(path, out=harness.out, scheduler=address)
        finally:
            with socket.create_connection(harness.listener.getsockname()) as line:
                line.sendall(b"0 0\n")

    restarted, repeated = ThreadPoolExecutor(1).submit(restart), set()
    while (call := harness.call()).pid:
        repeated.add(call.mark)
        call.release()
    restarted.result()
    assert not repeated & finished and len(repeated | finished | {held.mark}) == RUNS
    assert_same_results(harness.out, expected)


def test_local_workers_end_on_ctrl_c_and_the_study_resumes(harness, reference, started):
    path, expected = reference
    driver = harness.driver(path, "--workers", 2, stderr=subprocess.PIPE)
    first, second = harness.call(), harness.call()
    assert len({first.pid, second.pid, driver.pid}) == 3
    first.release()
    third = harness.call()
    os.killpg(driver.pid, signal.SIGINT)
    errors = driver.communicate(timeout=PATIENCE)[1]
    assert driver.returncode == 130 and errors.startswith("genbound: stopped.")
    assert len(errors.splitlines()) == 1
    assert second.line.recv(1) == third.line.recv(1) == b""  # Both workers are gone.
    assert harness.stored(1) == {first.mark}

    genbound.study(path, out=harness.out)
    assert len(started) == RUNS - 1
    assert_same_results(harness.out, expected)


def test_a_task_that_kills_its_process_fails_alone(tmp_path):
    flag = tmp_path / "crashed"
    once = f"import os\nif not os.path.exists({str(flag)!r}): open({str(flag)!r}, 'x'); os._exit(1)"
    tasks = {"a": "1 + 1", "always": "__import__('os')._exit(1)", "once": f"exec({once!r}) or 3"}
    outcomes = dict(run_locally(eval, tasks | {"b": "2 + 2"}, workers=2))
    assert outcomes == {"a": 2, "always": None, "once": 3, "b": 4} and flag.exists()


def test_under_dask_only_the_task_that_kills_its_worker_fails(tmp_path):
    distributed = pytest.importorskip("distributed", reason="the extra `cluster` is not installed")
    import dask

    # The one worker holds a finished task and a waiting one when the third kills it.
    def task(name, then):
        return (
            f"print({name!r}, file=open({str(tmp_path / 'starts')!r}, 'a'), flush=True) or {then}"
        )

    tasks = {name: task(name, "__import__('time').sleep(0.2) or 1") for name in "abcd"}
    tasks["b"] = task("b", "__import__('time').sleep(0.5) or __import__('os')._exit(1)")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster,
    ):
        outcomes = dict(run_on_cluster(eval, tasks, cluster.scheduler_address, "test"))
    assert outcomes == {"a": 1, "b": None, "c": 1, "d": 1}
    assert sorted((tmp_path / "starts").read_text().split()) == list("abbcd")


def test_a_scheduler_that_is_not_there(write, cli, tmp_path):
    dask = pytest.importorskip("dask", reason="the extra `cluster` is not installed")
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        run = cli("study", write("[grid]"), "--out", tmp_path / "out", "--scheduler", address)
    assert run.status == 2 and f"Cannot reach a Dask scheduler at {address}" in run.err
