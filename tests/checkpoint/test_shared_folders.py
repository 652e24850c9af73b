"""Saving on a network file system, where locks and the cache of names belong to one host."""

import errno
import fcntl
import os
import random
import threading
from pathlib import Path

import pytest

import distrt as flow
from tests.layouts import RANK, WORLD, S, make


class Turns:
    """Runs threads one at a time, and may switch between them at each call to the file system."""

    def __init__(self, seed, monkeypatch, check):
        self._random, self._check = random.Random(seed), check
        self._changed = threading.Condition()
        self._threads, self._running = [], None
        for name in ("open", "listdir", "stat", "write", "replace", "unlink", "mkdir", "rmdir"):
            monkeypatch.setattr(os, name, self._watched(getattr(os, name)))
        monkeypatch.setattr(fcntl, "flock", lambda descriptor, flags: None)

    def _watched(self, real):
        def call(*arguments, **keywords):
            if threading.current_thread() is self._running and self._random.random() < 0.12:
                self._switch()
            return real(*arguments, **keywords)

        return call

    def _switch(self):
        me, self._running = threading.current_thread(), None
        self._check()
        self._running = self._random.choice(self._threads) if self._threads else None
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._running is me or me not in self._threads)

    def run(self, *jobs):
        def main(job):
            with self._changed:
                self._changed.wait_for(lambda: self._running is threading.current_thread())
                try:
                    job()
                finally:
                    self._threads.remove(threading.current_thread())
                    self._switch()

        threads = [threading.Thread(target=main, args=(job,), daemon=True) for job in jobs]
        self._threads, self._running = list(threads), threads[0]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("is_first", [True, False])
def test_jobs_that_save_at_once_without_locks_leave_a_whole_checkpoint(
    tmp_path, monkeypatch, is_first
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    refusals = set()
    for seed in range(16):
        folder, finished, faults = tmp_path / str(seed), [], []

        def save(number, folder=folder, finished=finished):
            flow.checkpoint.save(folder, {"w": flow.full((2,), number), "number": number})
            finished.append(number)

        def job(number, save=save):
            for _ in range(2):
                try:
                    save(number)
                except (RuntimeError, OSError) as error:
                    refusals.add(str(error))

        def check(folder=folder, finished=finished, faults=faults):
            try:
                if finished or flow.checkpoint.exists(folder):
                    state = flow.checkpoint.load(folder, {"w": None})
                    assert state["w"].tolist() == [state["number"]] * 2
            except Exception as error:
                faults.append(error)

        if not is_first:
            save(0)
        with pytest.MonkeyPatch.context() as patch:
            Turns(seed, patch, check).run(*(lambda n=n, job=job: job(n) for n in (1, 2, 3)))
        assert not faults
        assert any(finished)
        save(4)
        assert len(os.listdir(folder)) == 2
    assert refusals
    assert not [refusal for refusal in refusals if "another job is saving" not in refusal]


@pytest.mark.mpi
def test_hosts_that_remember_a_missing_name_save_and_load(folder, monkeypatch):
    """Like NFS, the stand-in forgets the missing names of a directory when that is listed."""
    missing, listdir = set(), os.listdir

    def cached(real):
        def call(path, *arguments, **keywords):
            if missing & {Path(path), *Path(path).parents}:
                raise FileNotFoundError(errno.ENOENT, "cached", str(path))
            try:
                return real(path, *arguments, **keywords)
            except FileNotFoundError:
                names = reversed([Path(path), *Path(path).parents])
                missing.add(next(name for name in names if not os.access(name, os.F_OK)))
                raise

        return call

    def listing(path):
        names = cached(listdir)(path)
        missing.difference_update([name for name in missing if name.parent == Path(path)])
        return names

    # Rank 0's host creates the folder, and each rank writes only its own shard file.
    if RANK:
        monkeypatch.setattr(os, "stat", cached(os.stat))
        monkeypatch.setattr(os, "open", cached(os.open))
        monkeypatch.setattr(os, "listdir", listing)
    folder = folder / "run"
    assert not flow.checkpoint.exists(folder)
    flow.checkpoint.save(folder, {"w": make([1.0] * WORLD, S(0))})
    assert flow.checkpoint.exists(folder)
    assert flow.checkpoint.load(folder, {"w": None})["w"].sum().item() == WORLD
