"""`distrt verify` on real jobs. scripts/bench/verify.py runs all of the programs."""

import re
from pathlib import Path

import pytest

import distrt as flow
from tests.jobs import run_job
from tests.verification.programs import BUGS, CORRECT, line_of_bug, script

MANUAL = (Path(__file__).parents[2] / "docs" / "verifying.md").read_text(encoding="utf-8")


def verify(body, ranks=2, **options):
    return run_job(script(body), ranks, launcher="verify", timeout=300, **options)


@pytest.mark.parametrize(
    ("name", "ranks", "details"),
    [
        ("a replay that shifts within shards", 2, ["step +2", r"S0 on cpu \[0, 1\]", "in norm"]),
        ("DDP with unequal batches", 2, ["op +backward", "gradient of Sequential.2"]),
        ("a replica written by rank 0 alone", 3, ["op +zero_", "ranks 0 and 1 differ"]),
        ("gradient of a shard scaled by a hook", 2, ["op +to_local", "the gradient of"]),
        ("one percent in float32, in the third step", 2, ["step +3"]),
        ("another op on several ranks", 2, ["different ops", "1 rank +relu", "2 ranks +gelu"]),
        ("clipping by a local norm, until the ranks diverge", 2, ["step +1", "DivergenceError"]),
        ("a threshold from NumPy that depends on the shard", 2, ["op +gt"]),
        ("a small learning rate times the world size, under autocast", 2, ["0.0002 with 2"]),
        ("weight decay on one rank, under autocast", 2, ["step +1", "ranks 0 and 1 differ"]),
    ],
)
def test_a_bug_is_found_at_its_line(name, ranks, details):
    job = verify(BUGS[name], ranks)
    assert job.returncode == 1, job.output
    line = line_of_bug(script(BUGS[name]))
    assert re.search(rf"first at\n\S*/job\.py:{line}: ", job.stdout), job.stdout
    for detail in details:
        assert re.search(detail, job.stdout), job.stdout


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("Adam on gradients that are only rounding", 3),
        ("no seeds", 2),
        ("a pipeline of the script's own blocks", 2),
        ("DDP only on several ranks, with accumulation", 2),
        ("no optimizer and no end", 2),
    ],
)
def test_a_correct_script_agrees_and_is_stopped(name, ranks):
    job = verify(CORRECT[name], ranks, options=["--steps", "2"])
    assert job.returncode == 0, job.output
    assert re.search(r"within rounding in all [\d,]+ values, in 2 steps", job.stdout), job.stdout


def test_an_overflow_in_only_one_run_is_no_failure_but_ends_the_comparison():
    body = """
        model = DDP(nn.Linear(8, 1))
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
        scaler = flow.amp.GradScaler("cpu", init_scale=2.0**18)
        for step in itertools.count():
            x = batch(step) / 100
            x[0] = 10
            optimizer.zero_grad()
            with flow.autocast("cpu", flow.float16):
                loss = model(x.chunk(world)[rank]).float().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    job = verify(body)
    assert job.returncode == 0, job.output
    assert "The rest cannot be judged.\nIn step 2, rounding" in job.stdout


def test_the_manual_shows_the_report_of_its_script():
    source, report = re.search(r"```python\n(.*?)```.*?```text\n(.*?)```", MANUAL, re.S).groups()
    job = run_job(source, 2, launcher="verify", timeout=300)
    assert job.returncode == 1, job.output
    shown = re.sub(r"\S*/job\.py", "loss.py", job.stdout)
    assert re.sub(r"\d\.\d+", "", shown) == re.sub(r"\d\.\d+", "", report)


def test_checkpoints_and_saved_files_are_left_alone_and_nothing_remains(tmp_path):
    scratch, folder, file = (tmp_path / name for name in ("scratch", "checkpoint", "weights"))
    scratch.mkdir()
    flow.checkpoint.save(folder, {"x": flow.zeros(4, 2)})
    flow.save({"x": flow.ones(1)}, file)
    before = {path: path.read_bytes() for path in (*folder.iterdir(), file)}
    body = f"""
        x, y = randn(4, 2), randn(4, 2)
        assert not flow.checkpoint.exists({str(folder)!r})
        assert flow.load({str(file)!r})["x"].tolist() == [1]
        flow.checkpoint.save({str(folder)!r}, {{"x": x}})
        flow.checkpoint.load({str(folder)!r}, {{"x": y}})
        flow.save({{"x": y}}, {str(file)!r}, global_dst_rank=0)
        assert flow.load({str(file)!r}, global_src_rank=0)["x"].tolist() == x.tolist()

        import pathlib, shutil
        for value in (1.0, 2.0):
            flow.checkpoint.save({str(folder)!r} + ".new", {{"value": value}})
            if rank == 0:
                shutil.rmtree({str(folder)!r})
                os.replace({str(folder)!r} + ".new", {str(folder)!r})
                _, name = tempfile.mkstemp(dir={str(tmp_path)!r})
                flow.save({{"value": value}}, name)
                os.remove({str(file)!r})
                pathlib.Path(name).rename({str(file)!r})
                assert flow.load({str(file)!r})["value"] == value
            flow.comm.barrier()
            assert flow.checkpoint.load({str(folder)!r}, {{"value": 0.0}})["value"] == value
        if rank == 0:
            for _ in range(2):
                pathlib.Path({str(file)!r}).unlink()
                shutil.rmtree({str(folder)!r})
    """
    job = verify(body, env={"TMPDIR": str(scratch)})
    assert job.returncode == 0, job.output
    assert {path: path.read_bytes() for path in (*folder.iterdir(), file)} == before
    assert set(tmp_path.iterdir()) == {scratch, folder, file}
    assert not list(scratch.glob("distrt*"))


@pytest.mark.parametrize("failing", [1, 2])
def test_a_script_that_fails_gives_its_error_and_status_2(failing):
    job = verify(f"assert world != {failing}, 'a wrong size'")
    assert job.returncode == 2, job.output
    assert "AssertionError: a wrong size" in job.stderr
    assert "_verify_rank" not in job.stderr


def test_ranks_that_diverge_before_any_value_differs_give_status_2():
    job = verify("randn(4, 2).to_global(sbp=B if rank else S1)")
    assert job.returncode == 2, job.output
    assert "DivergenceError" in job.stderr
    assert "failed before any value differed" in job.stdout


def test_a_script_that_takes_no_steps_and_never_ends_times_out():
    job = verify("while True: os.sched_yield()", options=["--timeout", "2"])
    assert job.returncode == 2, job.output
    assert "neither ended nor took 3 steps within 2 s" in job.stderr


def test_a_run_that_compares_nothing_says_so():
    job = verify("print('the sum is', flow.ones(2).sum().item())")
    assert job.returncode == 0, job.output
    assert "nothing is verified" in job.stdout
    assert job.stderr.count("the sum is 2.0") == 2


def test_data_that_changes_from_run_to_run_is_not_taken_for_rounding():
    job = verify("print(flow.tensor(list(os.urandom(16))).to_global(everywhere, B).sum())")
    assert job.returncode == 2, job.output
    assert "cannot be verified" in job.stdout
