import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest

from tests.jobs import _MARK, _end_survivors

DISTRT = str(Path(sys.executable).with_name("distrt"))
# Scripts call ready() when they are set up, so that a test never has to guess how long that takes.
PRELUDE = """\
import os, signal, subprocess, sys, time
from pathlib import Path
rank = int(os.environ["RANK"])
def ready(): Path(f"ready-{rank}").touch()
def wait_for(name):
    while not Path(name).exists(): time.sleep(0.01)
"""


class Launcher:
    """Runs commands in a folder of its own, and checks that no process outlives them."""

    def __init__(self, folder):
        self.folder = folder
        self._mark = uuid.uuid4().hex

    def script(self, source, name="job.py"):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(PRELUDE + textwrap.dedent(source))

    def start(self, *words, program=(DISTRT, "run"), env=None, **streams):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*program, *map(str, words)],
            cwd=self.folder,
            env={**os.environ, _MARK: self._mark, **(env or {})},
            text=True,
            **pipes | streams,
        )

    def wait_until_ready(self, process, ranks=2):
        deadline = time.monotonic() + 90
        while len(list(self.folder.glob("ready-*"))) < ranks:
            assert process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def finish(self, process, typed=None, patience=0, timeout=90):
        stdout, stderr = process.communicate(typed, timeout=timeout)
        assert not self.end_survivors(patience), stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def run(self, *words, **options):
        return self.finish(self.start(*words, **options))

    def end_survivors(self, patience=0):
        return _end_survivors(self._mark, patience)


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.end_survivors()
