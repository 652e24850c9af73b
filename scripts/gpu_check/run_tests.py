"""`run_tests.py FILE PART PARTS` runs a share of a file's tests, with or without pytest-mpi."""

from __future__ import annotations

import logging
import sys

import pytest

import distrt as flow
from gpu_check import device


class Share:
    def __init__(self, part: int, parts: int) -> None:
        self.part, self.parts = part, parts

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        def has_enough_ranks(item: pytest.Item) -> bool:
            least = (mark.kwargs.get("min_size", 1) for mark in item.iter_markers("mpi"))
            return max(least, default=1) <= flow.env.get_world_size()

        items[:] = list(filter(has_enough_ranks, items))[self.part :: self.parts]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Print a failure at once: the stage may time out, or crash, before pytest's summary."""
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-2500:]}", flush=True)
            print(report.caplog[-1500:], flush=True)


def main(path: str, part: str, parts: str) -> int:
    if not device.USES_STAND_INS:
        device.cupy()
    # This is where the reasons for which cuDNN declines go.
    logging.getLogger("distrt").setLevel(logging.INFO)
    arguments = [path, "-q", "--tb=short", "--no-summary", "-p", "no:cacheprovider"]
    arguments += ["-o", "faulthandler_timeout=90"]
    if flow.env.get_world_size() > 1:
        # Ranks are out of step after a failure, and distrt reports a divergence on descriptor 2.
        arguments += ["-m", "mpi", "-x", "--capture=sys"]
    status = pytest.main(arguments, plugins=[Share(int(part), int(parts))])
    # The file's tests may all be for another number of ranks.
    return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
