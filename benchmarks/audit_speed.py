"""The audit's time against that of sha256 over both folders, and its peak memory.

python benchmarks/audit_speed.py CHECKPOINT SOURCE
"""

import argparse
import hashlib
import resource
import time
from collections.abc import Callable
from pathlib import Path

from app.core.audit.run import audit
from app.core.text import format_bytes

ROUNDS = 3


def hash_files(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")


def timed(work: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("source", type=Path)
    arguments = parser.parse_args()
    paths = [path for folder in (arguments.checkpoint, arguments.source) for path in folder.iterdir() if path.is_file()]

    report = audit(arguments.checkpoint, arguments.source)  # It also warms the page cache for both sides.
    if not report.passed:
        raise SystemExit(f"The checkpoint fails the audit, which may then skip work: {report.findings[0].message}")
    hashing, auditing = [], []
    for _ in range(ROUNDS):
        hashing.append(timed(lambda: hash_files(paths)))
        auditing.append(timed(lambda: audit(arguments.checkpoint, arguments.source)))

    size = format_bytes(sum(path.stat().st_size for path in paths))
    print(f"{report.quantized_modules:,} modules ({'; '.join(report.formats)}), {size} in both folders")
    for index, clock in enumerate(("wall", "CPU")):
        hashed, audited = (min(times[index] for times in rounds) for rounds in (hashing, auditing))
        print(f"{clock:>4}: sha256 {hashed:.2f} s, audit {audited:.2f} s, {audited / hashed:.2f} times")
    print(f"Peak memory of the process: {format_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)}")


if __name__ == "__main__":
    main()
