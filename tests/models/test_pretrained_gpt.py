import functools
import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import distrt as flow
from distrt import _transport as transport
from tests.jobs import ROOT, run_job
from tests.layouts import RANK, WORLD, B, S, everywhere, make

DISTILGPT2 = "distilbert/distilgpt2"
PROMPT, NEW_TOKENS = "The capital of France is", 6


@functools.cache
def distilgpt2_in_transformers():
    """The prompt's token ids, their logits, and the greedy continuation as ids and as text."""
    import torch
    from transformers import AutoTokenizer, GPT2LMHeadModel

    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2)
    model = GPT2LMHeadModel.from_pretrained(DISTILGPT2)
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    greedy = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)
    logits = model(ids).logits.detach()
    return ids.numpy(), logits.numpy(), greedy.tolist(), tokenizer.decode(greedy[0])


def from_every_rank(value):
    return transport.current.gather_objects(
        transport.world_group(), transport.CollectiveDescriptor("test"), value
    )


def distilgpt2():
    try:
        model, problem = flow.models.GPT.from_pretrained(DISTILGPT2), None
    except ConnectionError as error:
        model, problem = None, str(error)
    for reason in filter(None, from_every_rank(problem)):
        pytest.skip(reason)
    return model


def check_against_transformers(model, as_tensor):
    ids, logits, greedy, _ = from_every_rank(distilgpt2_in_transformers() if RANK == 0 else None)[0]
    np.testing.assert_allclose(model(as_tensor(ids)).detach().numpy(), logits, atol=1e-3)
    assert model.generate(as_tensor(ids), NEW_TOKENS).tolist() == greedy


def test_distilgpt2_whole():
    check_against_transformers(distilgpt2(), flow.tensor)


if WORLD in (2, 3):

    @pytest.mark.mpi
    def test_distilgpt2_tensor_parallel():
        model = distilgpt2()
        flow.distribute(model, everywhere(), model.tensor_parallel_sbp())
        assert model.head.weight.to_local().shape[0] < model.vocab_size
        check_against_transformers(model, lambda ids: make(ids, B))


def test_the_example_prints_the_greedy_text():
    distilgpt2()
    source = (ROOT / "scripts/examples/generate.py").read_text()
    job = run_job(source, 2, args=[PROMPT, "--tokens", NEW_TOKENS], timeout=180)
    assert job.returncode == 0, job.output
    assert job.stdout == distilgpt2_in_transformers()[3] + "\n"


@pytest.fixture(scope="module")
def tiny_gpt2():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_positions": 5, "n_embd": 6, "n_layer": 2, "n_head": 2}
    special = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **special, n_inner=7, layer_norm_epsilon=0.01))
    for parameter in model.parameters():
        # Values that bfloat16 holds exactly.
        parameter.data = torch.randn_like(parameter).bfloat16().float()
    return model.eval()


@pytest.fixture
def folder(tiny_gpt2, tmp_path):
    tiny_gpt2.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("form", ["whole", "sharded", "without a head", "bfloat16"])
def test_a_folder_gives_the_logits_of_transformers(tiny_gpt2, tmp_path, form):
    import copy

    import torch

    saved = copy.deepcopy(tiny_gpt2.transformer if form == "without a head" else tiny_gpt2)
    saved.to(torch.bfloat16 if form == "bfloat16" else torch.float32)
    saved.save_pretrained(tmp_path, max_shard_size="1KB" if form == "sharded" else "1GB")
    assert (tmp_path / "model.safetensors").exists() == (form != "sharded")
    model, ids = flow.models.GPT.from_pretrained(tmp_path), [[3, 1, 4, 1, 5]]
    expected = tiny_gpt2(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(model(flow.tensor(ids)).detach().numpy(), expected, atol=1e-4)


@pytest.mark.mpi
def test_a_model_that_is_made_sharded_has_the_whole_ones_values(tmp_path):
    rng, sizes = np.random.default_rng(0), {"n_positions": 2, "n_embd": 6, "n_head": 2}
    layers = {"ln_1": (6,), "attn.c_attn": (6, 18), "attn.c_proj": (6, 6), "ln_2": (6,)}
    layers |= {"mlp.c_fc": (6, 24), "mlp.c_proj": (24, 6)}
    shapes = {"wte.weight": (11, 6), "wpe.weight": (2, 6), "ln_f.weight": (6,), "ln_f.bias": (6,)}
    for name, shape in layers.items():
        shapes |= {f"h.0.{name}.weight": shape, f"h.0.{name}.bias": shape[-1:]}
    tensors = {key: rng.random(shape, np.float32) for key, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "gpt2", "vocab_size": 11, "n_layer": 1, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def values(model):
        return {key: value.numpy() for key, value in model.state_dict().items()}

    def made():
        flow.manual_seed(0)
        return flow.models.GPT(11, 2, 6, 1, 2), flow.models.GPT.from_pretrained(tmp_path)

    wholes = made()
    for sbp in (S(0), S(1)):
        with flow.utils.global_view.global_mode(True, everywhere(), sbp):
            models = made()
        for model, whole in zip(models, wholes, strict=True):
            assert model.head.weight.sbp == (sbp,)
            np.testing.assert_equal(values(model), values(whole))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type is 'bert'"),
        ({"activation_function": "relu"}, "activation_function is 'relu'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"n_layer": 1}, "no place for"),
        ({"n_layer": 3}, "no values for blocks.2"),
        ({"vocab_size": 12}, "shape of its transformer.wte.weight"),
        ({"attn_pdrop": 0.0}, "dropout="),
    ],
)
def test_a_model_that_gpt_cannot_be_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        flow.models.GPT.from_pretrained(folder)


def test_dropout_replaces_the_saved_rates(folder):
    edit_config(folder, attn_pdrop=0.0)
    assert flow.models.GPT.from_pretrained(str(folder), dropout=0.3).dropout.p == 0.3


def test_missing_and_damaged_files_are_named(folder):
    load, weights = flow.models.GPT.from_pretrained, folder / "model.safetensors"
    tensors = load_file(weights)
    del tensors["transformer.ln_f.bias"]
    save_file(tensors, weights)
    with pytest.raises(ValueError, match=r"no values for norm\.bias"):
        load(folder)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        load(folder)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        load(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        load(folder)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load(folder / "absent")


def test_without_huggingface_hub_only_folders_load(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert flow.models.GPT.from_pretrained(folder).vocab_size == 11
    with pytest.raises(ImportError, match=r"distrt\[hub\]"):
        flow.models.GPT.from_pretrained(DISTILGPT2)
