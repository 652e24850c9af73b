"""A fake rank, on which nothing has data. The checks share one job."""

import json

import pytest

from tests.jobs import run_job
from tests.meta.checks import CHECKS


@pytest.fixture(scope="module")
def failures():
    source = "from tests.meta.checks import main; main()"
    job = run_job(source, 1, launcher="python")
    assert job.returncode == 0, job.output
    return json.loads(job.stdout)


@pytest.mark.parametrize("name", CHECKS)
def test_on_a_fake_rank(failures, name):
    assert name not in failures, failures[name]
