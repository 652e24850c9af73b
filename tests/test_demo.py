"""The demo: its training function within these ranks, and its command as real jobs."""

import codecs
import dataclasses
import functools
import os
import pty
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import distrt as flow
from tests.jobs import ROOT, run_job
from tests.layouts import WORLD, only_on

EXAMPLES = ROOT / "scripts" / "examples"
with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
    import demo
    import demo_options

# An odd batch, so that its shards are uneven.
SMALL = demo_options.Options(autocast=False, batch_size=5, context_length=12, width=24, layers=2)
TEXT = "Größe und naïve 日本語 🙂\nsecond line\n" * 4


@functools.cache
def manual():
    return demo.Corpus(demo_options.Options().read_text())


def losses(trainer, steps=20):
    return [trainer.step() for _ in range(steps)]


@functools.cache
def local_losses(options):
    return losses(demo.Trainer(dataclasses.replace(options, eager=True), manual(), None))


def global_trainer(options, parallel):
    options = dataclasses.replace(options, ranks=WORLD, parallel=parallel)
    placement = flow.placement("cpu", np.arange(WORLD).reshape(options.mesh_shape()))
    return demo.Trainer(options, manual(), placement)


every_mode = pytest.mark.parametrize(
    "parallel", ["data", "tensor", "sequence", *["both"] * (WORLD == 4)]
)


@pytest.mark.mpi
@every_mode
@pytest.mark.parametrize("eager", [False, True])
def test_the_losses_are_those_of_one_process(parallel, eager):
    assert SMALL.dropout > 0
    actual = losses(global_trainer(dataclasses.replace(SMALL, eager=eager), parallel))
    np.testing.assert_allclose(actual, local_losses(SMALL), rtol=0, atol=1e-4)


@pytest.mark.mpi
@only_on(3)
@pytest.mark.parametrize("parallel", ["zero", "pipeline", "auto"])
@pytest.mark.parametrize("eager", [False, True])
def test_the_modes_for_large_models(parallel, eager):
    options = dataclasses.replace(SMALL, parallel=parallel, eager=True)
    alone = demo.Trainer(options, manual(), None)
    expected = losses(alone, 3)
    trainer = global_trainer(dataclasses.replace(options, eager=eager), parallel)
    np.testing.assert_allclose(losses(trainer, 3), expected, rtol=0, atol=1e-4)
    assert len(trainer.sample(2)) == 2


@pytest.mark.mpi
@every_mode
@pytest.mark.parametrize("dtype", [flow.bfloat16, flow.float16])
def test_autocast_stays_near_float32(parallel, dtype):
    with flow.autocast("cpu", dtype):
        trainer = global_trainer(dataclasses.replace(SMALL, autocast=True), parallel)
    assert trainer.state.scaler.is_enabled() == (dtype is flow.float16)
    actual, expected = losses(trainer, 5), local_losses(SMALL)[:5]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01)
    assert actual != expected


def test_without_dropout_the_losses_are_pytorchs():
    import torch

    from tests.models.torch_gpt import copy_of

    trainer = demo.Trainer(demo_options.Options(autocast=False, dropout=0.0), manual(), None)
    peer = copy_of(trainer.state.model)
    optimizer = torch.optim.AdamW(peer.parameters(), demo.LEARNING_RATE, demo.BETAS)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, demo.learning_rate_factor)
    expected = []
    for step in range(1, 21):
        inputs, targets = (torch.tensor(x.numpy()) for x in trainer.batch(step))
        loss = torch.nn.functional.cross_entropy(peer(inputs).transpose(1, 2), targets)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        expected.append(loss.item())
    np.testing.assert_allclose(losses(trainer), expected, rtol=0, atol=1e-4)


def run_demo(*arguments):
    """What scripts/demo.sh does once it has its environment."""
    source = f"import runpy; runpy.run_path({demo_options.__file__!r}, run_name='__main__')"
    return run_job(source, 1, launcher="python", args=arguments, timeout=300)


def printed_losses(job):
    assert job.returncode == 0, job.output
    lines = re.findall(r"^step (\d+) loss (\S+)$", job.stdout, re.MULTILINE)
    assert [int(step) for step, _ in lines] == list(range(1, 21))
    return [float(loss) for _, loss in lines]


def test_a_job_on_a_mesh_prints_the_losses_of_one_process():
    job = run_demo("--parallel", "both", "--steps", 20, "--no-autocast")
    actual, expected = printed_losses(job), local_losses(demo_options.Options(autocast=False))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    assert actual[-1] < actual[0] - 1
    assert job.stdout.count("tokens per second") == 1
    assert len(job.stdout.partition("generated text:\n")[2]) == demo.SAMPLE_LENGTH + 1


def test_the_default_job_learns_a_short_utf16_text(tmp_path):
    path = tmp_path / "my text.txt"
    path.write_text(TEXT, encoding="utf-16", newline="\r\n")
    job = run_demo("--text", path, "--steps", 20)
    actual = printed_losses(job)
    assert actual[-1] < actual[0] / 2
    assert set(job.stdout.partition("generated text:\n")[2]) <= set(TEXT)


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(terminal, "w", encoding="utf-8") as stream:
        with mock.patch.object(sys, "stdout", stream), demo.progress(9) as show:
            show(3, 2.5, 1234.0)
        # A terminal passes output on in pieces, so it is read up to a mark.
        print("the end", file=stream, flush=True)
        output = b""
        while b"the end" not in output:
            output += os.read(screen, 1 << 16)
    os.close(screen)
    shown = output.decode()
    assert "3/9" in shown and "loss 2.500  1,234 tokens/s" in shown


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_form_of_a_text_reads_alike(tmp_path, encoding, mark, newline):
    path = tmp_path / "text"
    path.write_text(mark + TEXT, encoding=encoding, newline=newline)
    assert demo_options.parse(["--text", str(path)]).read_text() == TEXT


def error_line(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        demo_options.parse(list(arguments))
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (codecs.BOM_UTF16_LE, "is empty"),
        (b"x" * 64, "64 characters, and training needs at least 65"),
        ("naïve".encode("latin-1") * 20, "not valid UTF-8 near byte 2"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
        (b"text\0" * 20, "not text"),
    ],
)
def test_a_bad_file_is_a_one_line_error(tmp_path, capsys, content, message):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    line = error_line(capsys, "--text", str(path))
    assert message in line and str(path) in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 0", "--ranks must be at least 1"),
        ("--steps many", "--steps"),
        ("--dropout nan", "--dropout"),
        ("--parallel model", "--parallel"),
        ("--parallel both --ranks 3", "such as --ranks 4"),
        ("--parallel tensor --ranks 5", "1, 2, 3, 4, 6, 12"),
        ("--text .", "not a regular file"),
        ("--fast", "--fast"),
    ],
)
def test_a_bad_argument_is_a_one_line_error(capsys, arguments, message):
    assert message in error_line(capsys, *arguments.split())


def test_the_command_prints_an_error_once(tmp_path):
    command = [sys.executable, demo_options.__file__, "--text", "absent.txt"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "error: cannot read absent.txt: No such file or directory\n"
