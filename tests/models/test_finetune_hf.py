"""The example that fine-tunes a model of transformers, on a tiny Llama."""

import re
import runpy
import sys

import pytest

from tests.jobs import ROOT, run_job

EXAMPLE = ROOT / "scripts/examples/finetune_hf.py"
WORDS = ["one", "two", "three", "café"]


@pytest.fixture
def folder(tmp_path):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=4, num_attention_heads=2, attention_dropout=0.1, **sizes)
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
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
