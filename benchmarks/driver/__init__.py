"""The driver of `run.py` and `benchmarks.gpu`. They list jobs; it runs them and shows results."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path

from benchmarks.driver import report
from benchmarks.driver.worker import Job, Result, Worker, attempt


def merge(job: Job, updates: Iterable[Result]) -> list[Result]:
    """A result for each candidate. An update that names none is about `job.candidate`."""
    results: dict[str, Result] = {}
    start = time.monotonic()
    for update in list(updates) or [{}]:
        name = update.get("candidate", job.candidate)
        results.setdefault(name, {"case": job.case, "candidate": name, "status": "ok"})
        results[name] |= update
    return [result | {"took": round(time.monotonic() - start, 1)} for result in results.values()]


def run(
    stages: Mapping[str, Iterable[Job]],
    only: str,
    save: Callable[[Job, list[Result]], None],
    *,
    log: Path | None = None,
    deadline: float = math.inf,
    stage_seconds: float = math.inf,
) -> bool:
    """Runs the jobs whose name contains `only`, and returns whether any failed.

    With a `log` for its output, a child process runs them, under the time limits. `deadline` is on
    the clock of `time.monotonic`. Without one they run in this process, which needs no `fork`.
    """
    chosen = {stage: [job for job in jobs if only in job.name] for stage, jobs in stages.items()}
    if not any(chosen.values()):
        sys.exit(f"No job's name contains {only!r}.")
    failed = False
    for stage, jobs in chosen.items():
        stop = min(deadline, time.monotonic() + stage_seconds)
        with closing(Worker(jobs, log)) as worker:
            for index, job in enumerate(jobs):
                updates = worker.run(index, stop) if log else attempt(job)
                results = [{"stage": stage} | result for result in merge(job, updates)]
                save(job, results)
                report.show(job, results)
                failed |= any(result["status"] in report.FAILURES for result in results)
    return failed
