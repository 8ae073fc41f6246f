"""Runs the unit tests, test_gpt and pytest, and ends with one line that sums their counts. `make test` calls this."""

import re
import subprocess
import sys
from collections import Counter

OUTCOMES = ("passed", "failed", "skipped")
SHORT_SPINS = ["env", "GOMP_SPINCOUNT=1000"]  # as train_gpt arranges for itself in kernels/cpu/spinning.h
RUNNERS = (
    [*SHORT_SPINS, "build/unit_tests", "--gtest_brief=1"],
    [*SHORT_SPINS, "./test_gpt", "--gtest_brief=1"],
    [sys.executable, "-m", "pytest", "-q"],
)


def count_outcomes(output: str) -> Counter[str]:
    """Reads GoogleTest's closing lines, or a last line such as "3 passed, 1 skipped"."""
    counts: Counter[str] = Counter()
    if ran := re.search(r"^\[=+\] (\d+) tests? from .* ran\.", output, re.MULTILINE):
        for outcome, number in re.findall(r"^\[ +(PASSED|SKIPPED) +\] (\d+) test", output, re.MULTILINE):
            counts[outcome.lower()] = int(number)
        counts["failed"] = int(ran[1]) - counts.total()
    else:
        last_line = output.rstrip().rpartition("\n")[2]
        for number, outcome in re.findall(r"(\d+) (passed|failed|skipped|error)", last_line):
            counts["failed" if outcome == "error" else outcome] += int(number)
    return counts


def run(command: list[str]) -> Counter[str]:
    """A runner that crashes, or that reports no test at all, counts as a failure."""
    print("==", *command, flush=True)
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as runner:
        for line in runner.stdout or ():
            lines.append(line)
            print(line, end="", flush=True)
    counts = count_outcomes("".join(lines))
    if not counts["failed"] and (runner.returncode != 0 or counts.total() == 0):
        print(f"This runner ended with status {runner.returncode} after reporting {counts.total()} tests")
        counts["failed"] = 1
    return counts


def main() -> int:
    total: Counter[str] = sum(map(run, RUNNERS), Counter())
    print("== all tests")
    print(", ".join(f"{total[outcome]} {outcome}" for outcome in OUTCOMES))
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
