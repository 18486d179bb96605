"""Runs jobs in a child process, so that a crash, a hang or a CUDA error costs only one job.

The child is forked, which starts at once and lets a job be any function. CUDA doesn't survive a
fork, so the parent must never make a JAX array.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import jax


class Result(TypedDict, total=False):
    stage: str
    case: str
    candidate: str
    status: Literal["ok", "wrong", "failed", "skipped", "not run"]
    note: str
    took: float  # Seconds for the whole job.
    error: float  # As a multiple of the tolerance.
    temporary_bytes: int
    host_seconds: float
    device_seconds: float
    clock_error: str
    platform: str


class Job(NamedTuple):
    case: str
    candidate: str  # Empty if the job has several, or none.
    run: Callable[[], Iterable[Result]]  # Yields fields as they come, so that a crash spares them.
    jax_on_gpu: bool = True  # JAX takes most of a GPU's memory, so other users need it on the CPU.
    timeout: float = 120  # Seconds.
    baseline: str = ""  # Of several candidates.

    @property
    def name(self) -> str:
        return f"{self.case}: {self.candidate}" if self.candidate else self.case


def attempt(job: Job) -> Iterator[Result]:
    try:
        yield from job.run()
    except Exception as error:
        traceback.print_exc()
        message = str(error).strip().partition("\n")[0][:200]
        yield {"status": "failed", "note": f"{type(error).__name__}: {message}"}


def _serve(jobs: Sequence[Job], pipe: Connection, parents_end: Connection, log: Path) -> None:
    os.setpgrp()  # So that whatever a job starts is killed with it.
    parents_end.close()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    while True:
        job = jobs[pipe.recv()]
        print(f"== {job.name}")
        if job.jax_on_gpu:
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
        else:
            jax.config.update("jax_platforms", "cpu")
        for fields in attempt(job):
            pipe.send(fields)
        pipe.send(None)


class Worker:
    """Keeps one child for as long as its jobs succeed. Their output goes to `log`."""

    def __init__(self, jobs: Sequence[Job], log: Path | None) -> None:
        self.jobs, self.log = jobs, log
        self.child: multiprocessing.process.BaseProcess | None = None
        self.jax_on_gpu = False

    def run(self, index: int, deadline: float) -> Iterator[Result]:
        """The job's fields, and why it ended early if it did. The clock is `time.monotonic`."""
        job, start, status = self.jobs[index], time.monotonic(), "ok"
        if start >= deadline:
            yield {"status": "not run", "note": "past the deadline"}
            return
        if self.child is None or job.jax_on_gpu != self.jax_on_gpu:
            self._start(job.jax_on_gpu)
        end = min(deadline, start + job.timeout)
        try:
            self.pipe.send(index)
            while self.pipe.poll(max(end - time.monotonic(), 0)):
                if (fields := self.pipe.recv()) is None:
                    break
                status = fields.get("status", status)
                yield fields
            else:
                self.close()
                if end < deadline:
                    yield {"status": "failed", "note": f"timed out after {job.timeout} s"}
                elif status == "ok":
                    yield {"status": "not run", "note": "cut off by the deadline"}
        except (EOFError, ConnectionError):
            yield {"status": "failed", "note": f"the process died, with code {self.close()}"}
        if status == "failed":  # After a CUDA error, every later call would fail too.
            self.close()

    def _start(self, jax_on_gpu: bool) -> None:
        self.close()
        context = multiprocessing.get_context("fork")
        self.pipe, childs_end = context.Pipe()
        self.child = context.Process(
            target=_serve, args=(self.jobs, childs_end, self.pipe, self.log)
        )
        self.child.start()
        childs_end.close()
        self.jax_on_gpu = jax_on_gpu

    def close(self) -> int | None:
        """Kills the child and all that it started, and returns its exit code."""
        child, self.child = self.child, None
        if child is None:
            return None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()  # In case it has no group yet.
        child.join(30)  # Its GPU memory is free once it has gone.
        self.pipe.close()
        return child.exitcode
