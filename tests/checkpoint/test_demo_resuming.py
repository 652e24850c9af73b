"""The demo's `--checkpoint`."""

import re

import numpy as np

import distrt as flow
from tests.jobs import run_job
from tests.test_demo import EXAMPLES, SMALL, demo, demo_options, local_losses, manual, run_demo


def printed_losses(job):
    lines = re.findall(r"^step (\d+) loss (\S+)$", job.stdout, re.MULTILINE)
    return {int(step): float(loss) for step, loss in lines}


def test_killed_on_2_ranks_and_resumed_on_3_it_gives_the_unbroken_losses(tmp_path):
    source = """
        import os, signal, sys
        sys.path.append(sys.argv.pop(1))
        import demo

        def step(trainer, real=demo.Trainer.step):
            if trainer.state.step == 12 and demo.flow.env.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(trainer)

        demo.Trainer.step = step
        demo.main()
    """
    arguments = ["--steps", 20, "--no-autocast", "--checkpoint", tmp_path / "run"]
    killed = run_job(source, 2, launcher="distrt", args=[EXAMPLES, *arguments], timeout=300)
    assert killed.returncode != 0
    resumed = run_demo("--ranks", 3, *arguments)
    assert resumed.returncode == 0, resumed.output
    before, after = printed_losses(killed), printed_losses(resumed)
    assert 10 <= max(before) <= 12
    assert list(after) == list(range(11, 21))
    unbroken = local_losses(demo_options.Options(autocast=False))
    np.testing.assert_allclose(list((before | after).values()), unbroken, rtol=0, atol=1e-4)


def test_a_run_with_a_loss_scale_resumes_one_without(folder):
    first, second = (demo.Trainer(SMALL, manual(), None).state for _ in range(2))
    second.scaler = flow.amp.GradScaler(init_scale=8)
    first.step = 3
    first.save(folder)
    second.resume(folder)
    assert (second.step, second.scaler.get_scale()) == (3, 8)
    second.save(folder)
    first.scaler = flow.amp.GradScaler()
    first.resume(folder)
    assert first.scaler.get_scale() == 8


def test_a_folder_that_is_not_a_checkpoint_is_an_error_before_training(tmp_path):
    (tmp_path / "notes.txt").touch()
    job = run_demo("--checkpoint", tmp_path)
    assert (job.returncode, printed_losses(job)) == (2, {})
    assert job.stderr.count("it is not a checkpoint") == 1
    assert "Traceback" not in job.stderr
