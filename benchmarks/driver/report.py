"""Prints and saves each result as it comes, and summarises all that a folder holds."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks import timing
from benchmarks.driver.worker import Job, Result

FAILURES = "failed", "wrong"
COPY = "device copy"


def save(folder: Path, machine: str, results: list[Result]) -> None:
    with (folder / "results.jsonl").open("a") as file:
        file.writelines(json.dumps({"machine": machine} | result) + "\n" for result in results)
    (folder / "summary.txt").write_text(summary(folder) + "\n", encoding="utf-8")


def show(job: Job, results: list[Result]) -> None:
    """A table if the job timed several candidates, and otherwise a line for each."""
    if len(timings := [x for x in results if _seconds(x)]) > 1:
        print(_table(timings, job.baseline), flush=True)
        results = [x for x in results if x["status"] != "ok"]
    for result in results:
        if result["status"] != "not run":
            name = job._replace(candidate=result["candidate"]).name
            detail = result.get("note") or (_milliseconds(result) if _seconds(result) else "")
            print(f"{result['stage']:<9}{result['status']:<8}{name}  {detail}".rstrip(), flush=True)


def _seconds(result: Result) -> float:
    return result.get("device_seconds") or result.get("host_seconds", 0)


def _milliseconds(result: Result) -> str:
    return f"{1e3 * _seconds(result):.3f} ms{' (host)' * ('device_seconds' not in result)}"


def _table(timings: list[Result], baseline: str) -> str:
    """If `baseline` wasn't timed, the first takes its place."""
    seconds, notes = {x["candidate"]: _seconds(x) for x in timings}, {}
    for result in timings:
        size = result.get("temporary_bytes", 0) / 1e6
        memory = f"{size:9.1f} MB of temporaries" if size >= 1 else ""
        notes[result["candidate"]] = " (host)" * ("device_seconds" not in result) + memory
    baseline = baseline if baseline in seconds else timings[0]["candidate"]
    return timing.table(timings[0]["case"], seconds, baseline, **notes)


def _by_case(results: list[Result], *stages: str) -> dict[str, list[Result]]:
    """The timings of correct results, fastest first. One made before a crash still counts."""
    cases = defaultdict(list)
    for result in results:
        if result["stage"] in stages and _seconds(result) and result["status"] != "wrong":
            cases[result["case"]].append(result)
    return {case: sorted(timings, key=_seconds) for case, timings in cases.items()}


def _best_tunings(results: list[Result]) -> Iterator[str]:
    for case, timings in _by_case(results, "tune").items():
        best, default = timings[0], [x for x in timings if x["candidate"] == "default"]
        ratio = "".join(f", {_seconds(best) / _seconds(x):.2f} of the default's" for x in default)
        yield f"{case}\n  best of {len(timings)}: {best['candidate']}, {_milliseconds(best)}{ratio}"


def _outcomes(results: list[Result]) -> Iterator[str]:
    for stage in dict.fromkeys(result["stage"] for result in results):
        own = [result for result in results if result["stage"] == stage]
        counts = Counter(result["status"] for result in own)
        yield f"{stage}: " + ", ".join(f"{count} {status}" for status, count in counts.items())
        for result in own:
            if result["status"] in FAILURES:
                yield f"  {result['case']}: {result['candidate']}: {result['note']}"


def summary(folder: Path) -> str:
    """For each machine: the timings, the best tunings and the failures. A later result wins."""
    machines: dict[str, dict[tuple[str, ...], Result]] = defaultdict(dict)
    for result in map(json.loads, (folder / "results.jsonl").read_text().splitlines()):
        known = machines[result["machine"]]
        key = result["stage"], result["case"], result["candidate"]
        if key not in known or result["status"] != "not run":
            known[key] = result
    sections = []
    for machine, known in machines.items():
        results = list(known.values())
        tables = (_table(timings, COPY) for timings in _by_case(results, "time", "torch").values())
        sections += [machine, *map("\n".join, (tables, _best_tunings(results), _outcomes(results)))]
    return "\n\n".join(filter(None, sections))
