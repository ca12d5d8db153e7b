"""Time and memory for a ledger of a million records: `python benchmarks/ledger.py`.

Each step runs in a process of its own, and does what a command does before and after its model's work.
"""

import argparse
import hashlib
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import accounting
from _dp_io import record_ids
from accounting._epsilon.costs import Price
from accounting._ledger.charging import LedgerOptions


def run(path: Path, records: int, *, files: bool) -> None:
    """The check and the charge. A file's digest is made from its name, so no time goes to reading it."""
    names = [f"patient-{index // 4:06}/scan-{index % 4}.png" for index in range(records)]
    with mock.patch.object(record_ids, "digest", lambda name: hashlib.sha256(name.encode()).hexdigest()[:32]):
        admission = LedgerOptions(ledger=path, budget=100.0).admit(
            [record_ids.canonical(name) for name in names],
            command="adapt" if files else "release",
            unit="image" if files else "row",
            price=Price.of_sums(1.0822),
            delta=1e-6,
            files=zip(names, names, strict=True) if files else (),  # type: ignore[arg-type]
        )
    assert admission.claim is not None
    admission.claim.charge()


def report(name: str, path: Path, step: Callable[[], object]) -> None:
    wall, cpu = time.perf_counter(), time.process_time()
    step()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"| {name} | {wall:.1f} | {cpu:.1f} | {peak / 1e6:.0f} | {path.stat().st_size / 1e6:.0f} |",
        flush=True,
    )


def measure(path: Path, records: int, *, files: bool) -> None:
    kind, few = "Images" if files else "Rows", min(records, 2000)
    steps: dict[str, Callable[[], object]] = {
        f"a first run on {records:,}": lambda: run(path, records, files=files),
        "the same again": lambda: run(path, records, files=files),
        f"a run on {few:,} of them": lambda: run(path, few, files=files),
        "`dp-account ledger`": lambda: accounting.ledger_state(path),
    }
    for name, step in steps.items():
        process = multiprocessing.get_context("fork").Process(
            target=report, args=(f"{kind}: {name}", path, step)
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    records = parser.parse_args().records
    print("| Step | Seconds | CPU seconds | Peak memory, MB | File, MB |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for files in (False, True):
            measure(Path(folder, f"ledger-{files}"), records, files=files)


if __name__ == "__main__":
    main()
