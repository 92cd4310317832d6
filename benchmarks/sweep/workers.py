"""Runs trials in processes, so that a type which crashes or hangs costs only its own result.

The standard pools cannot end one task, and break as a whole when a process dies.
"""

import contextlib
import multiprocessing
import queue
import resource
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection

from benchmarks.sweep.outcome import Outcome, Verdict

MAX_BYTES = 8 << 30
_SECONDS_TO_EXIT = 5

Task = Callable[[str], Outcome]


def run_all(
    task: Task, model_types: Iterable[str], processes: int, seconds: float
) -> Iterator[Outcome]:
    """Yields the outcomes as they come. Each type has `seconds` to finish."""
    workers = [_Worker(task) for _ in range(processes)]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run_one(model_type: str) -> Outcome:
        worker = idle.get()
        try:
            return worker.run(model_type, seconds)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(processes)
    try:
        for future in as_completed([threads.submit(run_one, name) for name in model_types]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._start()

    def run(self, model_type: str, seconds: float) -> Outcome:
        if not self._process.is_alive():
            self._start()
        try:
            if self._is_starting:  # The imports do not count against the first type's time.
                self._is_starting = self._pipe.recv()
            self._pipe.send(model_type)
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            why = f"It did not finish within {seconds:g} s."
        except (EOFError, ConnectionError):
            self._process.join()
            why = f"Its process ended with status {self._process.exitcode}."
        self._process.kill()
        self.stop()
        return Outcome(model_type, Verdict.CRASHED, (why,))

    def stop(self) -> None:
        self._pipe.close()
        self._process.join(_SECONDS_TO_EXIT)
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._task, theirs), daemon=True)
        self._process.start()
        self._is_starting = True
        theirs.close()


def _serve(task: Task, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    pipe.send(False)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(task(pipe.recv()))
