"""The count that ends `make test` must never turn a failure into a pass."""

import sys

import pytest
from run_tests import run

GTEST = "[==========] 9 tests from 2 test suites ran. (5 ms total)\n[  PASSED  ] 4 tests.\n[  SKIPPED ] {} tests."


@pytest.mark.parametrize(
    ("output", "status", "expected"),
    [
        (GTEST.format(5), 0, (4, 0, 5)),
        (GTEST.format(3), 1, (4, 2, 3)),
        ("a test printed 7 passed\n1 failed, 3 passed, 2 skipped, 2 errors in 0.1s", 1, (3, 3, 2)),
        ("3 passed, 0 failed, 1 skipped", 0, (3, 0, 1)),
        ("3 passed, 0 failed, 1 skipped", 139, (3, 1, 1)),
        ("[ RUN      ] Ops.Crashes", 134, (0, 1, 0)),
        ("", 0, (0, 1, 0)),
    ],
)
def test_counts(output, status, expected):
    counts = run([sys.executable, "-c", f"print({output!r}); exit({status})"])
    assert (counts["passed"], counts["failed"], counts["skipped"]) == expected
