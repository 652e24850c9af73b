"""Runs a rank's script as Python would, and reports at once when it fails.

A rank that uses MPI waits for the others as it exits, so its exit status alone would come too
late. This file is run by its path and imports only the standard library.

    python _runner.py (script.py | -m module) [arguments]
"""

import atexit
import builtins
import contextlib
import io
import json
import os
import runpy
import sys
import time
import traceback
import zipfile
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

# Files in DISTRT_REPORT_DIR. distrt writes the first three; the failure may come from here too.
FAILURE = "failure-{rank}.json"
WAITING = "waiting-{rank}.txt"
TRACE = "trace-{rank}.jsonl"
LOADED_MPI = "loaded-mpi-{rank}"
FINISHED = "finished-{rank}"


class _Reporter:
    """Writes this rank's files. Processes forked from the rank inherit it, and write nothing."""

    def __init__(self) -> None:
        self._folder = os.environ["DISTRT_REPORT_DIR"]
        self._rank = int(os.environ["RANK"])
        self._pid = os.getpid()

    def is_rank(self) -> bool:
        return os.getpid() == self._pid

    def write(self, name: str, text: str = "") -> bool:
        path = os.path.join(self._folder, name.format(rank=self._rank))
        if not self.is_rank() or os.path.exists(path):
            return False
        try:
            with open(f"{path}.runner", "w") as file:
                file.write(text)
            os.replace(f"{path}.runner", path)
        except OSError:
            return False
        return True

    def fail(self, status: int, text: str, place: str = "") -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        report = {
            "rank": self._rank,
            "time": time.time(),
            "status": status,
            "text": text,
            "place": place,
            # Without MPI the rank can run its exit handlers to their end, whatever the others do.
            "ends_alone": "mpi4py.MPI" not in sys.modules or os.environ.get("WORLD_SIZE") == "1",
        }
        if not self.write(FAILURE, json.dumps(report)) and text:
            print(text.rstrip("\n"), file=sys.stderr)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As an import finder, note that the rank is about to join the MPI world."""
        if name == "mpi4py.MPI":
            self.write(LOADED_MPI)


def _execute(words: list[str]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__dict__.update(__builtins__=builtins, __annotations__={})
    # This is what `python -m` calls. The public run_module removes `__main__` again on return,
    # which breaks pickling in exit handlers and in threads that are still running.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    path = os.path.abspath(words[0])
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        _search_first(os.getcwd())
        run_module(words[1])
    elif os.path.isdir(path) or zipfile.is_zipfile(path):
        sys.argv = words
        _search_first(path, always=True)
        run_module("__main__", alter_argv=False)
    else:
        sys.argv = words
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        main.__dict__.update(__file__=path, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), main.__dict__)


def _search_first(folder: str, always: bool = False) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _without_runner(frames: TracebackType | None) -> TracebackType | None:
    """Drop the frames up to this file's last. Under `distrt verify`, `_execute` runs twice."""
    rest = frames
    while frames is not None:
        if frames.tb_frame.f_code.co_filename == __file__:
            rest = frames.tb_next
        frames = frames.tb_next
    return rest


def _place_of(request: SystemExit) -> str:
    """The line that asked to exit, not counting the functions that stand in for `sys.exit`."""
    place = ""
    for frame, line in traceback.walk_tb(request.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_globals is not globals() and package not in ("distrt", *sys.stdlib_module_names):
            place = f"{frame.f_code.co_filename}:{line}"
    return place


def _main() -> None:
    reporter = _Reporter()
    sys.meta_path.insert(0, reporter)
    atexit.register(reporter.write, FINISHED)  # registered first, so it runs last
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Lines show as they are printed, and are not lost when the rank is stopped.
        sys.stdout.reconfigure(line_buffering=True)
    try:
        _execute(sys.argv[1:])
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            reporter.fail(1, str(request.code), _place_of(request))
            sys.exit(1)
        if request.code and request.code % 256:
            reporter.fail(request.code % 256, "", _place_of(request))
        raise
    except BaseException as error:
        error.with_traceback(_without_runner(error.__traceback__))
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        if sys.excepthook is sys.__excepthook__:
            reporter.fail(status, "".join(traceback.format_exception(error)))
        else:
            sys.excepthook(type(error), error, error.__traceback__)  # distrt's does not return
            reporter.fail(status, "")
        sys.exit(status)


if __name__ == "__main__":
    _main()
