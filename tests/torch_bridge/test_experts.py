"""transformers' mixtures of experts train with their weights split by expert."""

import copy

import pytest
import torch

import distrt as flow
from distrt.nn.parallel import enable_zero, sbp_from_tp_plan
from tests.layouts import WORLD, S, everywhere
from tests.torch_bridge.pairs import converted, split

BATCH, LENGTH, WIDTH = 12, 16, 64


def shrunk(name):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        name,
        vocab_size=50,
        hidden_size=WIDTH,
        intermediate_size=20,
        moe_intermediate_size=20,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=5,
        num_experts_per_tok=2,
        initializer_range=0.2,
        output_router_logits=True,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def eager(model, optimizer):
    def step(ids):
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss

    return step


class Recorded(flow.nn.Graph):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, ids):
        loss = self.model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "stage", "stepper"),
    [
        ("mixtral", 3, eager),
        ("qwen3_moe", 1, eager),
        ("mixtral", 0, Recorded),
        ("qwen3_moe", 3, Recorded),
    ],
)
def test_tokens_travel_and_experts_stay(name, stage, stepper):
    reference = shrunk(name)
    sbps = sbp_from_tp_plan(flow.from_torch(copy.deepcopy(reference)), everywhere(), experts=True)
    stacks = [f"model.layers.0.mlp.experts.{each}" for each in ("gate_up_proj", "down_proj")]
    assert sbps == dict.fromkeys(stacks, (S(0),))
    model = converted(reference, sbp=sbps)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
    if stage:
        enable_zero(model, optimizer, stage)

    batches = torch.randint(50, (3, BATCH, LENGTH))
    ours = stepper(model, optimizer)
    theirs = eager(reference, torch.optim.SGD(reference.parameters(), lr=0.1))
    with flow.debug.trace() as trace:
        found = [ours(split(ids)).item() for ids in batches]
    assert found == pytest.approx([theirs(ids).item() for ids in batches], rel=1e-4)

    in_layer = [event for event in trace.events if event.module.endswith("experts")]
    assert ("route" in {event.kind for event in in_layer}) == (WORLD > 1)
    smallest_stack = model.get_parameter(stacks[1]).numel() * 4
    assert all(event.kind == "route" or event.nbytes < smallest_stack for event in in_layer)


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="no expert-parallel plan"):
        sbp_from_tp_plan(flow.from_torch(torch.nn.Linear(2, 2)), everywhere(), experts=True)
