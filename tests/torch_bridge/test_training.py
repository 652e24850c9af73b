"""A model of transformers trains and generates as in PyTorch, in each of distrt's modes."""

import copy
import json

import pytest
import torch

import distrt as flow
from distrt.nn.parallel import Pipeline, enable_zero, sbp_from_tp_plan
from tests.checkpoint.support import from_all_ranks
from tests.jobs import run_plan
from tests.layouts import WORLD, B, S, everywhere, make, only_on, placements
from tests.torch_bridge.pairs import assert_close, assert_same_gradients, converted, split
from tests.torch_bridge.test_graphs import Step


def losses(model, optimizer, batch, steps=2):
    found = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def pytorch_losses(model, batch, steps=2):
    model = copy.deepcopy(model)
    return pytest.approx(losses(model, torch.optim.AdamW(model.parameters()), batch, steps), 1e-4)


def all_split(batch):
    return {name: split(each) for name, each in batch.items()}


@pytest.mark.mpi
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_zero_with_recomputation(llama, padded):
    model = converted(llama)
    optimizer = flow.optim.AdamW(model.parameters())
    enable_zero(model, optimizer, stage=3)
    model.gradient_checkpointing_enable()
    calls = []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert losses(model, optimizer, all_split(padded)) == pytorch_losses(llama, padded)
    assert len(calls) == 4


@pytest.mark.mpi
def test_the_models_own_tensor_parallel_plan(llama, padded):
    placement = placements()[-1]
    sbps = sbp_from_tp_plan(flow.from_torch(copy.deepcopy(llama)), placement)
    assert sbps["model.layers.1.self_attn.k_proj.weight"][-1] == S(0)
    assert sbps["model.layers.1.mlp.down_proj.weight"] == (*[B] * (placement.ranks.ndim - 1), S(1))
    assert "model.norm.weight" not in sbps
    model = converted(llama, placement, sbps)
    assert losses(model, flow.optim.AdamW(model.parameters()), padded) == pytorch_losses(
        llama, padded
    )


@pytest.mark.mpi
@only_on(2)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("sbp", "per_block"), [(B, 4), (S(1), 8)])
def test_tensor_parallel_blocks_move_what_megatrons_do(llama, padded, sbp, per_block, autocast):
    model = flow.from_torch(llama)
    sbps = sbp_from_tp_plan(model, everywhere()) | {"model.embed_tokens.weight": S(0)}
    flow.distribute(model, everywhere(), sbps)
    ids = make(padded["input_ids"].numpy(), sbp)
    with flow.debug.trace() as trace:
        with flow.autocast("cpu", enabled=autocast):
            loss = model(**padded | {"input_ids": ids}).loss
        loss.backward()
    # The embedding and the head count as half a block. The loss and the norms' weights are small.
    large = [event for event in trace.events if event.nbytes >= 2 * ids.numel() * 32]
    assert len(large) == per_block * 2.5
    assert len(trace.events) <= len(large) + 5


@pytest.mark.mpi
@pytest.mark.parametrize("rows", [1, 5], ids=["one sequence", "padded"])
def test_a_sequence_that_is_split_by_position(llama, padded, rows):
    batch = {name: each[:rows] for name, each in padded.items()}
    by_position = {name: make(each.numpy(), S(1)) for name, each in batch.items()}
    model = converted(llama)
    with flow.debug.trace() as trace:
        found = losses(model, flow.optim.AdamW(model.parameters()), by_position)
    assert found == pytorch_losses(llama, batch)
    assert model(**by_position).logits.sbp == (S(1),)
    moved = {(e.op, e.nbytes) for e in trace.events if rows == 1 or ".layers." in e.module}
    # Beside attention's blocks and the parameters' gradients, only labels and the loss move.
    assert {op for op, nbytes in moved if nbytes > 64} <= {
        "scaled_dot_product_attention",
        "backward",
    }

    graph, alone = Step(converted(llama)), Step(converted(llama))
    expected = [alone({name: make(x.numpy(), B) for name, x in batch.items()}) for _ in range(2)]
    for out in expected:
        assert graph(by_position).loss.item() == pytest.approx(out.loss.item(), 1e-4)


def test_a_model_without_a_plan_is_refused():
    with pytest.raises(ValueError, match="no tensor-parallel plan"):
        sbp_from_tp_plan(flow.from_torch(torch.nn.Linear(2, 2)), everywhere())


@pytest.mark.mpi
def test_autocast(llama, padded):
    with flow.autocast("cpu"):
        found = converted(llama)(**all_split(padded))
    with torch.autocast("cpu"):
        expected = llama(**padded)
    assert (found.logits.dtype, found.loss.dtype) == (flow.bfloat16, flow.float32)
    assert found.loss.item() == pytest.approx(expected.loss.item(), rel=1e-2)


@pytest.mark.mpi
def test_a_checkpoint_resumes_in_another_layout(llama, padded, tmp_path):
    folder, batch, found = from_all_ranks(tmp_path)[0], all_split(padded), []
    for stage in (3, 1):
        model = converted(llama)
        optimizer = flow.optim.AdamW(model.parameters())
        enable_zero(model, optimizer, stage)
        state = {"model": model, "optimizer": optimizer}
        if found:
            flow.checkpoint.load(folder / "run", state)
        found += losses(model, optimizer, batch, steps=1)
        flow.checkpoint.save(folder / "run", state)
    assert found == pytorch_losses(llama, padded)


@pytest.mark.mpi
def test_lora_trains_only_its_adapters_and_merges(llama, padded):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    reference = peft.get_peft_model(llama, config)
    model = flow.from_torch(copy.deepcopy(reference))
    sbps = sbp_from_tp_plan(model, everywhere())
    assert sbps["base_model.model.model.layers.0.self_attn.o_proj.base_layer.weight"] == (S(1),)
    flow.distribute(model, everywhere(), sbps)
    model(**padded).loss.backward()
    expected = reference(**padded)
    expected.loss.backward()
    assert_same_gradients(model, reference)
    assert type(flow.to_torch(model)) is type(reference)
    assert_close(model.merge_and_unload()(**padded).logits, expected.logits, 1e-4)


@pytest.mark.mpi
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate_gives_pytorchs_tokens(llama, padded, options):
    prompt = {name: padded[name].flip(1) for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, **options}
    found = converted(llama.eval()).generate(**all_split(prompt), **options)
    assert found.tolist() == llama.generate(**prompt, **options).tolist()


class Blocks(flow.nn.Module):
    """A stage that is made of a model's children."""

    def __init__(self, before, layer, rotary, after):
        super().__init__()
        self.before, self.layer, self.rotary, self.after = before, layer, rotary, after

    def forward(self, x):
        x = self.before(x)
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        return self.after(self.layer(x, position_embeddings=angles))


@pytest.mark.mpi
def test_children_are_the_stages_of_a_pipeline(llama, padded):
    model, ids, nothing = (
        flow.from_torch(copy.deepcopy(llama)),
        padded["input_ids"],
        flow.nn.Identity,
    )
    body = model.model
    head = flow.nn.Sequential(body.norm, model.lm_head)
    stages = [
        Blocks(body.embed_tokens, body.layers[0], body.rotary_emb, nothing()),
        Blocks(nothing(), body.layers[1], copy.deepcopy(body.rotary_emb), head),
    ]
    for stage, rank in zip(stages, (0, WORLD - 1), strict=True):
        flow.distribute(stage, flow.placement("cpu", [rank]))

    def loss_fn(logits, labels):
        return flow.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])

    loss = Pipeline(stages, loss_fn, micro_batches=2).step(split(ids), split(ids))
    expected = llama(input_ids=ids, labels=ids).loss
    expected.backward()
    assert_close(loss, expected)
    assert_same_gradients(model, llama)


PLANNED = """
import distrt as flow
from transformers import LlamaConfig, LlamaForCausalLM

world = flow.placement.all("cpu")
config = LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=40, num_hidden_layers=1)
model = flow.distribute(flow.from_torch(LlamaForCausalLM(config)), world)
optimizer = flow.optim.AdamW(model.parameters())
flow.nn.parallel.enable_zero(model, optimizer, stage=3)
ids = flow.randint(50, (64, 8), placement=world, sbp=flow.sbp.split(0))
for _ in range(3):
    model(input_ids=ids, attention_mask=ids > 0, labels=ids).loss.backward()
    optimizer.step()
"""


def test_a_plan_names_the_models_lines():
    assert "modeling_llama.py" in json.dumps(run_plan(PLANNED, 16))


@pytest.mark.mpi
def test_added_tokens_are_drawn_around_the_mean_embedding(llama):
    model = flow.distribute(flow.from_torch(llama), everywhere())
    model.resize_token_embeddings(53)
    weight = model.lm_head.weight
    assert weight.shape == (53, 32) and weight is model.model.embed_tokens.weight
    assert 0 < (weight[50:] - weight[:50].mean(0)).abs().max().item() < 1e-4
