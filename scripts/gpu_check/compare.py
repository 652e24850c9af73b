"""The comparisons of `distrt doctor`, on a GPU or on the stand-ins.

`compare.py doctor` checks each path as the doctor does, but takes a warning for a failure: a path
that a library has declined was not checked. Other arguments go to `distrt._selfcheck`.
"""

from __future__ import annotations

import sys

from gpu_check import device


def doctor() -> int:
    from distrt_launch import _doctor

    report = _doctor._Report()
    _doctor._check_paths(report, two_ranks_work=True, program=[__file__])
    return 1 if report.problems or report.warnings else 0


def compare() -> int:
    from distrt._selfcheck.__main__ import main

    device.cupy()
    return main()


if __name__ == "__main__":
    sys.exit(doctor() if sys.argv[1:] == ["doctor"] else compare())
