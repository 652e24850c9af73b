"""The example that fine-tunes a model of transformers, on a tiny Llama."""

import re
import runpy
import sys

import pytest

from tests.jobs import ROOT, run_job
from tests.models.tiny_llama import WORDS, write_tiny_llama

EXAMPLE = ROOT / "scripts/examples/finetune_hf.py"


@pytest.fixture
def folder(tmp_path):
    write_tiny_llama(tmp_path)
    (tmp_path / "text").write_text(" ".join(WORDS * 9), encoding="utf-16")
    return tmp_path


def test_it_resumes_on_fewer_ranks_and_transformers_loads_the_result(folder, monkeypatch, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def losses(ranks, steps, name):
        options = ["--checkpoint", folder / name, "--output", folder / "tuned", "--steps", steps]
        args = [folder, folder / "text", *options, "--length", 5, "--batch-size", 3, "--lr", 0.03]
        if ranks == 1:
            monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, args)])
            runpy.run_path(str(EXAMPLE), run_name="__main__")
            output = capsys.readouterr().out
        else:
            job = run_job(EXAMPLE.read_text(), ranks, args=args, timeout=300)
            assert job.returncode == 0, job.output
            output = job.stdout
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)]

    unbroken = losses(1, 6, "whole")
    assert len(unbroken) == 6
    assert losses(2, 2, "run") + losses(1, 6, "run") == pytest.approx(unbroken, abs=2e-4)
    ids = AutoTokenizer.from_pretrained(folder / "tuned")(" ".join(WORDS), return_tensors="pt")
    tuned = AutoModelForCausalLM.from_pretrained(folder / "tuned")
    assert tuned(ids.input_ids, labels=ids.input_ids).loss < unbroken[-1] < unbroken[0]
