"""The pytest plugin that tests/suite.py loads into each of its runs."""

import gc
import importlib.util
import itertools
import os
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent
CUDA_BACKEND = TESTS.parent / "distrt" / "_backends" / "cuda"

#: With --quick, the most tests that run from each file.
SAMPLE_SIZE = 5
#: --quick leaves these files out, because most of their tests start jobs, compile kernels or
#: import large libraries.
SLOW_FILES = """
    backends/test_cpu_openblas.py backends/test_tuned_compiler_and_threads.py
    checkpoint/test_demo_resuming.py checkpoint/test_kills.py cuda/test_selfcheck.py
    launch/test_doctor.py launch/test_endings.py launch/test_timeline.py
    models/test_finetune_gpt.py models/test_finetune_resnet.py models/test_pretrained_gpt.py
    ops/test_spatial.py planning/test_against_real_runs.py utils/data/test_worker_jobs.py
    transport/bootstrap/test_endings.py transport/bootstrap/test_startup.py
    transport/watchdog/test_diverging_programs.py test_demo.py test_gpu_check.py test_packaging.py
    models/test_finetune_hf.py ops/test_opinfo.py transport/bootstrap/test_launchers.py
    torch_bridge/test_experts.py torch_bridge/test_graphs.py torch_bridge/test_meta_device.py
    torch_bridge/test_training.py torch_bridge/test_transformers.py verification/test_command.py
    auto/test_auto_parallel.py auto/test_plans.py auto/test_search.py
""".split()  # noqa: SIM905

# Taken out of the environment, so that a pytest which a test starts does not write to it.
_status_file = os.environ.pop("SUITE_STATUS_FILE", None)
_STATUS = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run a few tests from each fast file")


def pytest_ignore_collect(collection_path, config):
    """Keep --doctest-modules from importing test helpers, and code that needs a missing CuPy."""
    if config.getoption("--quick") and collection_path in [TESTS / name for name in SLOW_FILES]:
        return True
    if collection_path.is_relative_to(TESTS) and collection_path.suffix == ".py":
        return not collection_path.name.startswith("test_") or None
    if collection_path == CUDA_BACKEND and importlib.util.find_spec("cupy") is None:
        return True
    return None


def _sample(items):
    """Evenly spaced tests from each file. They are the same on every rank and in every run."""
    for _, group in itertools.groupby(items, lambda item: item.path):
        tests = list(group)
        yield from tests[:: -(-len(tests) // SAMPLE_SIZE)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Deselect the other runs' tests. pytest-mpi would skip them, which buries real skips."""
    under_mpi = config.getoption("--only-mpi")
    kept = [item for item in items if (item.get_closest_marker("mpi") is not None) == under_mpi]
    if config.getoption("--quick"):
        kept = list(_sample(kept))
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_lasts():
    """Full collections would otherwise walk through PyTorch, the test items and cached plans."""
    gc.collect()
    gc.freeze()


def pytest_sessionstart(session):
    # Its summary of the MPI library is thirty lines long, and the same in every run.
    for plugin in session.config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "MPIPlugin":
            hook = session.config.hook.pytest_terminal_summary
            for implementation in hook.get_hookimpls():
                if implementation.plugin is plugin:
                    implementation.function = lambda *_: None


def pytest_sessionfinish(session, exitstatus):
    session.config.stash[_STATUS] = int(exitstatus)


def pytest_unconfigure(config):
    """Give the verdict now: the process itself cannot exit until every other rank does."""
    if _status_file is not None:
        sys.stdout.flush()
        draft = Path(f"{_status_file}.draft")
        draft.write_text(str(config.stash.get(_STATUS, int(pytest.ExitCode.USAGE_ERROR))))
        draft.replace(_status_file)
