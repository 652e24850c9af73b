"""A report of divergence names PYTHONHASHSEED if, and only if, the ranks' seeds differ."""

import pytest

from tests.jobs import run_job

SOURCE = """
    import distrt as flow

    x = flow.ones(4, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
    try:
        (x.sin() if flow.env.get_rank() else x.cos()).numpy()
    except flow.DivergenceError as error:
        print(error)
    if flow.env.get_rank():
        x.numpy()
"""


@pytest.mark.parametrize("seed", ["random", "7"])
def test_the_exception_and_the_final_report_name_the_variable(seed):
    job = run_job(SOURCE, 2, env={"PYTHONHASHSEED": seed})
    assert (job.stdout.count("have diverged"), job.stderr.count("have diverged")) == (2, 1)
    named = (job.stdout.count("PYTHONHASHSEED"), job.stderr.count("PYTHONHASHSEED"))
    assert named == ((2, 1) if seed == "random" else (0, 0))
