"""`distrt checkpoint`."""

import os
import subprocess
import sys

import pytest

import distrt as flow
from distrt_launch.cli import main
from tests.checkpoint.support import exactly, flip_byte, peak_of, shard_files
from tests.checkpoint.test_fixtures import CHECKPOINT, version_1_values


def test_show_and_merge_need_no_mpi_even_inside_a_job(tmp_path):
    source = (
        "import sys; sys.modules['mpi4py'] = None; from distrt_launch.cli import main;"
        "sys.exit(main(['checkpoint', 'show', '--verify', sys.argv[1]])"
        " or main(['checkpoint', 'merge', *sys.argv[1:]]))"
    )
    job = {"SLURM_STEP_NUM_TASKS": "4", "PMI_RANK": "1", "PMI_SIZE": "4", "PMIX_RANK": "1"}
    done = subprocess.run(
        [sys.executable, "-c", source, CHECKPOINT, tmp_path / "out.safetensors"],
        env=os.environ | job,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "format version: 1, ranks: 4, shard files: 4, checksums: right" in lines
    assert "model.3.weight float32 (3, 3), tied to 'model.0.weight'" in lines
    assert "schedule.last_epoch 2" in lines
    merged = flow.load(tmp_path / "out.safetensors")
    assert exactly(merged["values"]) == exactly(version_1_values())
    assert merged["model"]["3.weight"] is merged["model"]["0.weight"]


def test_merging_one_entry_gives_its_own_names(tmp_path):
    from safetensors.numpy import load_file

    out = tmp_path / "model.safetensors"
    assert main(["checkpoint", "merge", str(CHECKPOINT), str(out), "--only", "model"]) == 0
    assert set(load_file(out)) == {f"{n}.{name}" for n in "023" for name in ("weight", "bias")}


def test_merge_streams(folder, tmp_path):
    values = flow.arange(3 * 2**22, dtype=flow.int32).reshape(3, -1)
    flow.checkpoint.save(folder, {"w": values})
    assert (
        peak_of(lambda: main(["checkpoint", "merge", str(folder), str(tmp_path / "out")]))
        < 22 << 20
    )
    assert flow.equal(flow.load(tmp_path / "out")["w"], values)


@pytest.mark.parametrize(
    "words, message",
    [
        (["show", "DIR/nothing"], "no checkpoint"),
        (["show", "DIR/index.json"], "it is a file"),
        (["show", "DIR", "--verify"], ".shard: the block of 'w'"),
        (["merge", "DIR", "DIR/out"], ".shard: the block of 'w'"),
        (["merge", "DIR", "DIR/index.json"], "a file of the checkpoint"),
        (["merge", "DIR", "DIR/no/out"], "No such file"),
        (["merge", "DIR", "DIR/out", "--only", "x"], "no 'x', only ['w']"),
    ],
)
def test_errors_are_one_line(folder, capsys, words, message):
    flow.checkpoint.save(folder, {"w": flow.ones(2)})
    flip_byte(shard_files(folder)[0], 0)
    assert main(["checkpoint", *(word.replace("DIR", str(folder)) for word in words)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert len(os.listdir(folder)) == 2
