"""When the tuned kernels are loaded, how they are cached, and their threads."""

import queue
import runpy
import threading
import weakref
from collections import deque

import numpy as np
import pytest

from distrt._backends.cpu.tuned import parallel
from tests.jobs import run_job

GELU = """
    import sys
    import distrt as flow

    def gelu(size):
        result = flow.nn.functional.gelu(flow.ones(size)).bfloat16()
        assert (result == 0.83984375).all()
"""


def check(job):
    assert job.returncode == 0, job.output


@pytest.mark.parametrize(("size", "switch"), [(1000, "1"), (10**6, "0")])
def test_numba_is_not_imported_for_small_tensors_or_when_switched_off(size, switch):
    source = GELU + f"\n    gelu({size})\n    assert 'numba' not in sys.modules"
    check(run_job(source, 1, launcher="python", env={"DISTRT_TUNED_KERNELS": switch}))


def test_ranks_that_start_together_compile_a_kernel_once(tmp_path):
    source = f"""{GELU}
    flow.comm.barrier()
    gelu(10**5)
    from distrt._backends.cpu.tuned.casts import _copy
    print("compiled" if _copy.stats.cache_misses else "loaded", flush=True)
    """
    job = run_job(source, 3, env={"NUMBA_CACHE_DIR": str(tmp_path)})
    check(job)
    assert (job.stdout.count("compiled"), job.stdout.count("loaded")) == (1, 2)


@pytest.mark.parametrize(
    "refusal",
    [
        "caching._CacheLocator.ensure_cache_path",  # no folder can be written
        "caching.IndexDataCacheFile.save",  # the disk is full
    ],
)
def test_kernels_run_without_a_cache_and_on_a_plain_processor(tmp_path, refusal):
    source = f"""{GELU}
    from unittest import mock
    from numba.core import caching
    {refusal} = refuse = mock.Mock(side_effect=OSError("refused"))
    gelu(10**5 + 3)
    assert refuse.called and (flow.ones(10**5 + 3).half() == 1).all()
    """
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "generic"}
    check(run_job(source, 1, launcher="python", env=env))
    assert not list(tmp_path.rglob("*.nbc"))


def test_threaded_kernels_run_from_threads_after_a_fork_and_at_exit():
    source = f"""{GELU}
    import atexit, os
    from concurrent.futures import ThreadPoolExecutor
    flow.set_num_threads(3)
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(gelu, [10**6] * 6))
    if not (child := os.fork()):
        gelu(10**6)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    atexit.register(lambda: print(gelu(10**6) or "done"))
    """
    job = run_job(source, 1, launcher="python")
    check(job)
    assert job.stdout == "done\n", job.output


def test_a_loop_is_shared_and_its_errors_reach_the_caller(monkeypatch):
    monkeypatch.setattr(parallel, "get_num_threads", lambda: 2)
    together, ranges = threading.Barrier(2, timeout=30), []

    def loop(start, stop):
        together.wait()
        ranges.append((start, stop))
        if start:
            raise MemoryError

    with pytest.raises(MemoryError):
        parallel.run(loop, 5, 100 * parallel.GRAIN)
    assert sorted(ranges) == [(0, 2), (2, 5)]


def test_a_thread_that_is_held_up_keeps_no_array_alive():
    from distrt._backends.cpu.tuned import parallel

    pool, array = parallel._ThreadPool(), np.zeros(2)
    pool._queues.append(queue.SimpleQueue())  # that of a thread which never runs
    pool.run(lambda start, stop, out: out[start:stop].fill(1), deque([(0, 1), (1, 2)]), (array,))
    assert array.tolist() == [1, 1]
    array = weakref.ref(array)
    assert array() is None


def test_a_gemm_loop_is_compiled_again_when_gemm_or_its_own_package_changes(tmp_path, monkeypatch):
    from distrt._backends.cpu.tuned.gemm import pointers

    gemm, own = tmp_path / "gemm", tmp_path / "own"
    for folder in gemm, own:
        folder.mkdir()
    monkeypatch.setattr(pointers, "__file__", str(gemm / "pointers.py"))
    (own / "loops.py").write_text("def loop(): pass")

    def cache_key():
        pointers._source_hash.cache_clear()
        return pointers.loop(runpy.run_path(own / "loops.py")["loop"]).py_func.__qualname__

    keys = [cache_key(), cache_key()]
    for folder in gemm, own:
        (folder / "helpers.py").write_text("SIZE = 1")
        keys.append(cache_key())
    assert keys[0] == keys[1] and len(set(keys)) == 3
