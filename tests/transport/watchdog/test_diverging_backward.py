"""Real jobs whose ranks part ways while gradient buckets are under way."""

import textwrap

import pytest

from tests.jobs import run_job

PRELUDE = """\
import distrt as flow
from distrt._core.distributed import buckets
buckets.BUCKET_BYTES = 1 << 18
rank, everyone = flow.env.get_rank(), flow.placement.all("cpu")
model = flow.nn.Sequential(*(flow.nn.Linear(256, 256, bias=False) for _ in range(4)))
x = flow.ones(2, 256)
"""
WRAP = {
    "replicas": "model = flow.nn.parallel.DistributedDataParallel(model)\n",
    "global": "model.to_global(everyone, flow.sbp.broadcast)\n"
    "x = x.to_global(everyone, flow.sbp.split(0))\n",
}


def run(kind, source, ranks=2):
    return run_job(PRELUDE + WRAP[kind] + textwrap.dedent(source), ranks)


@pytest.mark.parametrize(
    ("kind", "instead", "words"),
    [
        ("replicas", "pass", "rank 1 has exited"),
        ("replicas", "model(x).sum().backward()", "rank 1 went on to a later step"),
        ("replicas", "flow.comm.barrier()", "waiting for each other"),
        ("global", "x.numpy()", "waiting for each other"),
    ],
)
def test_a_rank_skips_backward(kind, instead, words):
    source = f"""
        loss = model(x).sum()
        if rank == 1:
            {instead}
        else:
            loss.backward()
            print("paired")
    """
    job = run(kind, source)
    assert job.returncode != 0 and "paired" not in job.stdout, job.output
    assert job.stderr.count("the ranks have diverged") == 1, job.output
    assert words in job.stderr and "loss.backward()" in job.stderr


def test_one_rank_alone_breaks_off_backward():
    source = """
        if rank == 1:
            model[1].weight.register_hook(lambda grad: 1 / 0)
        try:
            model(x).sum().backward()
        except ZeroDivisionError:
            pass
        flow.comm.barrier()
    """
    job = run("replicas", source, 3)
    assert job.returncode != 0
    assert job.stderr.count("waiting for each other") == 1, job.output


def test_buckets_that_were_left_behind_do_not_spoil_the_exit():
    source = """
        model[rank].weight.register_hook(lambda grad: 1 / 0)
        try:
            model(x).sum().backward()
        except ZeroDivisionError:
            flow.comm.barrier()
    """
    job = run("replicas", source, 3)
    assert (job.returncode, job.output) == (0, "")
