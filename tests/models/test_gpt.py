import copy
import math

import numpy as np
import pytest

import distrt as flow
from tests.layouts import WORLD, B, S, everywhere, make, transfers

VOCAB, CONTEXT, WIDTH = 13, 7, 24
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(5, CONTEXT))
cross_entropy = flow.nn.functional.cross_entropy


def small_gpt(heads=12, **options):
    flow.manual_seed(0)
    model = flow.models.GPT(VOCAB, CONTEXT, WIDTH, 2, heads, **{"dropout": 0.0, **options})
    # With the initial biases and scales, a fault in how they are used would not show.
    with flow.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * flow.randn_like(parameter)
    return model


def loss_of(model, tokens):
    return cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])


def parallel_modes():
    """The placement, the parameters' sbps and the batch's."""
    patterns = flow.models.GPT.tensor_parallel_sbp
    modes = {"data": (everywhere(), {}, (S(0),)), "tensor": (everywhere(), patterns(), (B,))}
    if WORLD == 4:
        mesh = flow.placement("cpu", [[0, 1], [2, 3]])
        modes["both"] = (mesh, patterns(2), (S(0), B))
        modes["both, transposed"] = (mesh, patterns(2, 0), (B, S(0)))
    return modes


every_mode = pytest.mark.parametrize("mode", parallel_modes().values(), ids=parallel_modes())


def test_logits_and_gradients_are_pytorchs():
    import torch

    from tests.models.torch_gpt import copy_of

    model = small_gpt(heads=3)
    peer, tokens = copy_of(model), torch.tensor(TOKENS)
    logits = peer(tokens[:, :-1])
    torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:]).backward()
    loss_of(model, flow.tensor(TOKENS)).backward()
    own = model(flow.tensor(TOKENS[:, :-1])).detach().numpy()
    np.testing.assert_allclose(own, logits.detach(), atol=1e-5)
    for ours, theirs in zip(model.parameters(), peer.parameters(), strict=True):
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad, atol=1e-5)


def test_initial_weights_follow_gpt2():
    flow.manual_seed(0)
    model = flow.models.GPT(64, 64, 64, layers=2, heads=2)
    block = model.blocks[1]
    assert model.head.weight is model.token_embedding.weight
    for layer, std in [
        (model.token_embedding, 0.02),
        (model.position_embedding, 0.02),
        (block.attention.key, 0.02),
        (block.mlp.hidden, 0.02),
        (block.attention.output, 0.01),
        (block.mlp.output, 0.01),
    ]:
        assert layer.weight.std().item() == pytest.approx(std, rel=0.05)
    assert not block.mlp.hidden.bias.any() and not model.norm.bias.any()
    assert (block.mlp_norm.weight == 1).all() and (model.norm.weight == 1).all()


def test_the_default_sizes_are_those_of_gpt2_small():
    model = flow.models.GPT(_initialize=False)
    assert sum(parameter.numel() for parameter in model.parameters()) == 124_439_808


def test_leading_dimensions_are_batch_dimensions():
    model = small_gpt()
    whole = model(flow.tensor(TOKENS)).detach().numpy()
    for index in (2, None):
        logits = model(flow.tensor(TOKENS[index])).detach().numpy()
        np.testing.assert_allclose(logits, whole[index], atol=1e-5)


def test_greedy_generation_takes_the_likeliest_token_beyond_the_context():
    model = small_gpt(dropout=0.5)
    model.blocks[0].eval()
    tokens = model.generate(flow.tensor(TOKENS[:, :3]), 8)
    assert model.training and model.blocks[1].training and not model.blocks[0].training
    assert tokens[:, :3].tolist() == TOKENS[:, :3].tolist()
    model.eval()
    for end in range(3, 11):
        logits = model(tokens[:, max(end - CONTEXT, 0) : end])
        assert tokens[:, end].tolist() == logits[:, -1].argmax(-1).tolist()
    for sharp in ({"temperature": 1e-30}, {"temperature": 5.0, "top_k": 1}):
        assert model.generate(tokens[:, :3], 8, **sharp).tolist() == tokens.tolist()


def test_sampling_follows_the_temperature_and_top_k():
    model, prompt = small_gpt(), flow.tensor([[1]])
    logits = model(prompt)[0, 0].detach().numpy()
    chances = np.exp(logits / 0.5) * (logits >= np.sort(logits)[-4])
    drawn = model.generate(prompt.expand(1000, 1), 1, temperature=0.5, top_k=4)[:, 1].numpy()
    shares = np.bincount(drawn, minlength=VOCAB) / len(drawn)
    np.testing.assert_allclose(shares, chances / chances.sum(), atol=0.05)
    assert not shares[chances == 0].any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: flow.models.GPT(width=10, heads=3), ValueError, "multiple of heads"),
        (lambda _: flow.models.GPT(layers=0), ValueError, "layers must be at least 1"),
        (lambda _: flow.models.GPT(width=7.5), TypeError, "width must be an integer"),
        (lambda m: m(flow.zeros(1, 8, dtype=flow.int64)), ValueError, "context_length is 7"),
        (lambda m: m(flow.tensor([[VOCAB]])), IndexError, "13 is out of range"),
        (lambda m: m([[1]]), TypeError, "tokens"),
        (lambda m: m.generate(flow.zeros(1, 0, dtype=flow.int64), 1), ValueError, "length > 0"),
        (lambda m: m.generate(flow.tensor([[1]]), -1), ValueError, "max_new_tokens"),
        (lambda m: m.generate(flow.tensor([[1]]), 1, top_k=0), ValueError, "top_k"),
        (lambda m: m.generate(flow.tensor([[1]]), 1, temperature=math.nan), ValueError, "not nan"),
        (lambda m: m.tensor_parallel_sbp(2, 2), IndexError, "mesh_axis 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(small_gpt())


@pytest.mark.mpi
@every_mode
@pytest.mark.parametrize("heads", [12, 1], ids=["whole heads", "fewer heads than ranks"])
def test_every_mode_gives_the_local_gradients_and_text(mode, heads):
    placement, patterns, batch_sbp = mode
    local = small_gpt(heads, dropout=0.25)
    model = flow.distribute(copy.deepcopy(local), placement, patterns)
    results = []
    for each, tokens in ((local, flow.tensor(TOKENS)), (model, make(TOKENS, batch_sbp, placement))):
        flow.manual_seed(1)
        loss_of(each, tokens).backward()
        texts = [each.generate(tokens, 2), each.generate(tokens, 2, temperature=1.0, top_k=5)]
        results.append([x.numpy() for x in (*texts, *(p.grad for p in each.parameters()))])
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.mpi
@pytest.mark.parametrize("autocast", [False, True])
def test_a_tensor_parallel_block_moves_no_more_than_megatrons(autocast):
    model = small_gpt(dropout=0.1)
    block = flow.distribute(model, everywhere(), model.tensor_parallel_sbp()).blocks[0]
    values = np.random.default_rng(0).normal(size=(5, CONTEXT, WIDTH)).astype(np.float32)
    x = make(values, B, requires_grad=True)
    with transfers() as forward, flow.autocast("cpu", enabled=autocast):
        y = block(x)
    with transfers() as backward:
        y.backward(make(values, B))
    assert y.sbp == x.grad.sbp == (B,)
    for moved in (forward, backward):
        assert [transfer.kind for transfer in moved] == ["all_reduce"] * 2 * (WORLD > 1), moved
        assert sum(transfer.nbytes for transfer in moved) <= 2 * values.nbytes


@pytest.mark.mpi
def test_a_tensor_parallel_model_never_gathers_its_logits():
    model = small_gpt()
    flow.distribute(model, everywhere(), model.tensor_parallel_sbp())
    with transfers() as moved:
        loss_of(model, make(TOKENS, B)).backward()
    positions = TOKENS[:, 1:].size
    large = [transfer for transfer in moved if transfer.nbytes > 4 * WORLD * positions]
    # Four for each block, one for the embedding and one for the gradient that the head sends back.
    expected = [("all_reduce", 4 * positions * WIDTH)] * (4 * 2 + 2) * (WORLD > 1)
    assert [transfer[:2] for transfer in large] == expected, large


@pytest.mark.mpi
@pytest.mark.parametrize("autocast", [False, True])
def test_a_data_parallel_step_moves_only_gradients_and_scalars(autocast):
    model = flow.distribute(small_gpt(dropout=0.1), everywhere())
    optimizer = flow.optim.AdamW(model.parameters())
    with transfers() as moved:
        with flow.autocast("cpu", enabled=autocast):
            loss = loss_of(model, make(TOKENS, S(0)))
        loss.backward()
        flow.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    large = [transfer for transfer in moved if transfer.nbytes > 16 * WORLD]
    gradient_bytes = sum(4 * parameter.numel() for parameter in model.parameters())
    assert {transfer.kind for transfer in large} <= {"all_reduce"}, large
    assert sum(transfer.nbytes for transfer in large) == gradient_bytes * (WORLD > 1), large
