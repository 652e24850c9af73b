"""Modules that are made on the meta device, and filled after they have been distributed."""

import copy
import pickle

import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import distrt as flow
from distrt.checkpoint._tensor_files import TensorFiles
from tests.checkpoint.support import from_all_ranks, on_rank_0
from tests.jobs import run_plan
from tests.layouts import WORLD, B, P, S, everywhere, placements, sbps
from tests.torch_bridge.pairs import assert_close, batch, converted, split

SIZES = {"vocab_size": 21, "hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2}


@pytest.fixture
def folder(tmp_path):
    return from_all_ranks(tmp_path)[0]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def empty(make, *args):
    with torch.device("meta"):
        return flow.from_torch(make(*args))


def write(folder, tensors):
    on_rank_0(lambda: safetensors.torch.save_file(tensors, folder / "model.safetensors"))


def save(model, folder, **options):
    on_rank_0(lambda: model.save_pretrained(folder, **options))


def assert_same_tensors(model, reference):
    for kind in ("named_parameters", "named_buffers"):
        found, expected = (dict(getattr(each, kind)()) for each in (model, reference))
        assert {k: t.tolist() for k, t in found.items()} == {
            k: t.tolist() for k, t in expected.items()
        }


@pytest.mark.mpi
def test_every_layout_is_reached_without_a_transfer_and_then_filled(folder):
    reference = layers().bfloat16()
    write(folder, reference.state_dict())
    for placement in placements():
        for sbp in sbps(2, placement):
            model = empty(layers)
            with flow.debug.trace() as t:
                flow.distribute(model, placement, {"[02].weight": sbp}).double()
                assert all(each.is_meta for each in model.state_dict().values())
                model.load_pretrained(folder)
            assert not t.events and model[0].weight.sbp == sbp
            assert type(model[0].weight) is flow.nn.Parameter and model[0].weight.requires_grad
            assert_same_tensors(model, reference)


@pytest.mark.mpi
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("source", ["hub folder", "checkpoint", "state dict", "PyTorch's dict"])
def test_it_trains_under_zero_however_it_was_filled(llama, padded, folder, stage, source):
    model = empty(type(llama), llama.config).to_global(everywhere(), B)
    optimizer = flow.optim.SGD(model.parameters(), 0.1)
    flow.nn.parallel.enable_zero(model, optimizer, stage)
    if source == "hub folder":
        save(llama, folder, max_shard_size="20KB")
        assert (folder / "model.safetensors.index.json").exists()
        model.load_pretrained(folder)
    elif source == "checkpoint":
        flow.checkpoint.save(folder, {"model": converted(llama)})
        flow.checkpoint.load(folder, {"model": model})
    else:
        model.load_state_dict((converted(llama) if source == "state dict" else llama).state_dict())
    assert_same_tensors(model, llama)
    model(**{name: split(each) for name, each in padded.items()}).loss.backward()
    optimizer.step()
    llama(**padded).loss.backward()
    torch.optim.SGD(llama.parameters(), 0.1).step()
    assert_close(model.lm_head.weight, llama.lm_head.weight)


def step(model):
    model[0].weight.grad = flow.ones_like(model[0].weight)
    flow.optim.AdamW(model.parameters()).step()


USES = {
    "a call": lambda model, folder: model(batch()),
    "an operator": lambda model, folder: model[0].weight + model[0].weight,
    "a cast": lambda model, folder: model[0].weight.detach().double(),
    "a read": lambda model, folder: model[0].weight.tolist(),
    "a write to a part": lambda model, folder: model[0].weight.data[0].zero_(),
    "a step": lambda model, folder: step(model),
    "a checkpoint": lambda model, folder: flow.checkpoint.save(folder, {"w": model[0].weight}),
    "a file": lambda model, folder: flow.save(model[0].weight, folder / "file"),
    "a pickle": lambda model, folder: pickle.dumps(model),
    "to_torch": lambda model, folder: flow.to_torch(model),
    "a graph": lambda model, folder: Inference(model)(split(batch(), model[0].weight.placement)),
}


class Inference(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, x):
        return self.model(x)


@pytest.mark.mpi
@pytest.mark.parametrize("use", USES)
def test_using_a_tensor_without_values_is_an_error_that_names_it(use, folder):
    model = flow.distribute(empty(layers), placements()[-1])
    with pytest.raises(RuntimeError, match=r"0\.weight has no values"):
        USES[use](model, folder)
    assert "<no values yet>" in repr(model[0].weight) and not list(folder.iterdir())


@pytest.mark.mpi
def test_a_whole_write_fills_a_tensor_and_its_aliases_but_not_its_copies():
    model = flow.distribute(empty(nn.Linear, 4, 3), everywhere(), S(0))
    twin, alias = copy.deepcopy(model), model.state_dict()["weight"]
    flow.nn.init.normal_(model.weight)
    model.bias.data.fill_(2)
    assert alias.tolist() == model.weight.tolist() and model.bias.tolist() == [2, 2, 2]
    assert twin.weight.is_meta and twin.weight.sbp == (S(0),)
    twin.reset_parameters()
    assert twin(batch()).shape == (5, 3)


def test_a_computed_buffer_that_nothing_can_compute_again_stays_an_error(llama):
    def make():
        model = type(llama)(llama.config)
        model.model.register_buffer("steps", torch.arange(3.0), persistent=False)
        return model

    before, model = torch.get_rng_state(), empty(make)
    model.load_state_dict(llama.state_dict())
    assert model.model.rotary_emb.inv_freq.tolist() == llama.model.rotary_emb.inv_freq.tolist()
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(RuntimeError, match=r"model\.steps has no values"):
        model.model.steps.sum()


def test_accelerates_empty_weights_are_tied_again(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        original = type(llama)(llama.config)
    model = flow.from_torch(original)
    model.load_pretrained(tmp_path)
    assert_same_tensors(model, llama)


@pytest.mark.mpi
def test_old_names_and_the_base_models_prefix(folder):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES)
    reference = transformers.BertForSequenceClassification(config)
    old = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for key, value in reference.state_dict().items()
    }
    write(folder, old)
    base = flow.distribute(empty(transformers.BertModel, config), everywhere(), S(0))
    with pytest.warns(UserWarning, match="no place for 'classifier.bias', 'classifier.weight'"):
        base.load_pretrained(folder)
    assert_same_tensors(base, reference.bert)

    save(reference.bert, folder)
    model = flow.distribute(empty(type(reference), config), everywhere())
    keys = model.load_pretrained(folder, strict=False)
    assert keys == (["classifier.bias", "classifier.weight"], []) and model.classifier.bias.is_meta
    assert_same_tensors(model.bert, reference.bert)


@pytest.mark.mpi
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_each_rank_reads_only_its_part_of_fused_experts(folder, dim, monkeypatch):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=11)
    reference = transformers.MixtralForCausalLM(config)
    save(reference, folder)
    assert "experts.10.w1" in "".join(flow.load(folder / "model.safetensors"))
    model = flow.distribute(empty(type(reference), config), everywhere(), {"*experts*": S(dim)})
    parts, read_part = [], TensorFiles.read_part
    monkeypatch.setattr(TensorFiles, "read", None)
    monkeypatch.setattr(
        TensorFiles, "read_part", lambda *a: parts.append(read_part(*a)) or parts[-1]
    )
    model.load_pretrained(folder)
    assert sum(p.size for p in parts) == sum(p.to_local().numel() for p in model.parameters())
    assert_same_tensors(model, reference)


@pytest.mark.mpi
def test_other_conversions_run_on_whole_tensors(llama, folder, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, WeightConverter

    fused = WeightConverter(
        "mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [Chunk()]
    )
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda model: [fused])
    tensors = {key: each.clone() for key, each in llama.bfloat16().state_dict().items()}
    for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
        halves = [tensors.pop(f"{mlp}.{name}_proj.weight") for name in ("gate", "up")]
        tensors[f"{mlp}.both.weight"] = torch.cat(halves)
    write(folder, tensors)
    model = flow.distribute(empty(type(llama), llama.config), everywhere(), S(0))
    model.load_pretrained(folder)
    assert_same_tensors(model.model.layers, llama.model.layers)


@pytest.mark.mpi
def test_lora_adapters_start_as_in_peft(llama, padded, folder):
    import peft

    save(llama, folder)
    with torch.device("meta"):
        base = type(llama)(llama.config)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"])
    model = flow.distribute(flow.from_torch(peft.get_peft_model(base, lora)), everywhere(), S(0))
    assert model.load_pretrained(folder) == ([], [])
    assert_close(model(**padded).logits, llama(**padded).logits)
    assert all(p.abs().sum() > 0 for name, p in model.named_parameters() if "lora_A" in name)


DAMAGE = {
    "has no '2.bias'": lambda tensors: tensors.pop("2.bias"),
    r"2.bias with the shape \(2,\)": lambda tensors: tensors.update({"2.bias": torch.ones(2)}),
    "quantized": lambda tensors: tensors.update({"2.bias": torch.ones(1, dtype=torch.int8)}),
}


@pytest.mark.mpi
@pytest.mark.parametrize("message", DAMAGE)
def test_files_that_do_not_fit_change_nothing(folder, message):
    tensors = layers().state_dict()
    DAMAGE[message](tensors)
    write(folder, tensors)
    model = flow.distribute(empty(layers), everywhere(), {"0.weight": P})
    for load in (model.load_pretrained, lambda _: model.load_state_dict({"0.bias": torch.ones(3)})):
        with pytest.raises(RuntimeError, match=f"{message}|Missing"):
            load(folder)
        assert all(each.is_meta for each in model.state_dict().values())


@pytest.mark.mpi
def test_a_bad_folder_on_one_rank_raises_on_all(llama, folder):
    model, is_last = empty(type(llama), llama.config), flow.env.get_rank() == WORLD - 1
    tensors = {key: each.clone() for key, each in llama.state_dict().items()}
    write(folder, tensors)
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        model.load_pretrained(folder / "absent" if is_last else folder)
    write(folder, tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1})
    with pytest.raises(RuntimeError, match=r"different values for lm_head\.weight and model"):
        model.load_pretrained(folder)
    assert all(each.is_meta for each in model.parameters())


def test_a_plan_reads_no_files_and_holds_only_shards():
    source = """
        import torch, distrt as flow
        with torch.device("meta"):
            model = flow.from_torch(torch.nn.Linear(2**18, 2**18))
        world = flow.placement.all("cpu")
        optimizer = flow.optim.SGD(flow.distribute(model, world, flow.sbp.split(0)).parameters())
        model.load_pretrained("./absent")
        for _ in range(3):
            model(torch.ones(1, 2**18)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    shard = 2**38 // 64
    assert 2 * shard <= run_plan(source, 64)["groups"][0]["peak_bytes"] < 4 * shard
