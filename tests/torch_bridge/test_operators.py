"""The ways in which PyTorch code reaches a kernel other than by a function that distrt has too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distrt as flow
from tests.torch_bridge.pairs import Net, assert_agrees, assert_close, batch, converted, split

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]
aten = torch.ops.aten
ROWS = torch.tensor([[4, 0], [1, 4]])


def scripted(source):
    return torch.jit.CompilationUnit(source).f


def statistics(y):
    return y[0] + 2, y[1], torch.zeros(4), torch.ones(4)


gated = scripted("""
def f(y):
    z = (y * torch.sigmoid(1.702 * y) + torch.ones(4)).t().reshape(-1, 2)
    z[:, 0] += 1
    step = torch.ones(2)
    for _ in range(2):
        step += 1
        z = (z + step).sin()
    return torch.softmax(z[1:], 1) * float(y.size(0))
""")
filled = scripted("""
def f(y):
    table = torch.zeros(5, 6)
    table[:, :4] = y
    return table * 2
""")

#: Each is given the output of a linear layer, of shape (5, 4).
FUNCTIONS = {
    "batch_norm": lambda y: torch.batch_norm(y, *statistics(y), True, 0.1, 1e-3, False),
    "instance_norm": lambda y: torch.instance_norm(
        y.T[None], *statistics(y), True, 0.1, 1e-3, False
    ),
    "layer_norm": lambda y: torch.layer_norm(y, [4], y[0], y[1], 1e-3, False),
    "group_norm": lambda y: torch.group_norm(y, 1, y[0], y[1], 1e-3, cudnn_enabled=False),
    "dropout": lambda y: torch.dropout(y, 0.5, train=False) + torch.dropout(y, 1.0, True),
    "embedding": lambda y: torch.embedding(y, ROWS) + torch.embedding(y, ROWS, 1),
    "conv3d": lambda y: torch.conv3d(y.view(5, 1, 1, 2, 2), y[:2].view(2, 1, 1, 2, 2)),
    "convolution": lambda y: torch.convolution(
        y[:, None], y[None, :2], None, [2], [1], [1], True, [1], 1
    ),
    "grouped_mm": lambda y: (
        F.grouped_mm(y, y[:4] * torch.ones(2, 1, 1), offs=torch.tensor([2, 5]).int()) + 0
    ),
    "kl_div": lambda y: torch.kl_div(y, y.flip(0), 2, log_target=True),
    "losses": lambda y: (
        torch.binary_cross_entropy_with_logits(y, y.detach().sigmoid(), reduction=1)
        + torch.margin_ranking_loss(y, y * y, y.sign(), 0.5, 2)
        + torch.triplet_margin_loss(y, y * y, -y, 2.0, reduction=1)
    ),
    "pools": lambda y: torch.adaptive_max_pool1d(y, 2)[0] + torch.max_pool1d_with_indices(y, 2)[0],
    "numbers alone": lambda y: y[: torch.div(7, 2, rounding_mode="trunc")] * torch.mul(2, 1.5),
    "constant_pad_nd": lambda y: torch.constant_pad_nd(y, [1, 2], 3.0),
    "operators": lambda y: aten.add.Tensor(
        aten.slice(y, 1, 1, 3), aten.mean(y, [1], True), alpha=2
    ),
    "an operator that writes": lambda y: (aten.mul_(aten.select(y, 1, 0), 3), y)[1],
    "functions made of others in C++": lambda y: torch.kron(y.fliplr(), y.inner(y)),
    "decompositions": lambda y: torch.addr(y.rot90(), y[0], y[:, 0]) + aten.silu(y).T,
    "TorchScript": lambda y: sum(gated(y) for _ in range(4)),
    "vmap": lambda y: torch.vmap(lambda row: row.softmax(0) @ y.T + row.sum() * torch.ones(5))(y),
    "compile": lambda y: torch.compile(lambda each: each.sin() * torch.arange(4))(y),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_gives_pytorchs_output_and_gradients(name):
    with torch.compiler.set_stance("force_eager"):
        assert_agrees(Net(lambda self, x: FUNCTIONS[name](self.linear(x))), batch())


def test_a_write_to_a_tensor_that_cpp_made_raises():
    with pytest.raises(RuntimeError, match="would write to a tensor that PyTorch's C"):
        converted(Net(lambda self, x: filled(x)))(split(batch()))


def test_a_decomposition_that_distrt_cannot_finish_names_the_operator():
    with pytest.raises(NotImplementedError, match=r"(?s)aten.digamma.*torch.digamma, called at"):
        converted(Net(lambda self, x: torch.digamma(x)))(split(batch()))


def test_strides_that_cpp_code_chose_are_refused():
    with pytest.raises(NotImplementedError, match=r"aten\.as_strided"):
        converted(Net(lambda self, x: aten.as_strided(x[1:], [2], [1], 0)))(split(batch()))


def test_the_masks_that_transformers_makes_with_vmap():
    from transformers import masking_utils as masks

    def body(self, x):
        groups = (x > 0).long()
        same_group = lambda row, head, query, key: groups[row, query] == groups[row, key]  # noqa: E731
        allowed = masks.or_masks(masks.causal_mask_function, same_group)
        return masks.sdpa_mask(
            5,
            4,
            4,
            mask_function=allowed,
            attention_mask=x > -1,
            use_vmap=True,
            allow_is_causal_skip=False,
        )

    assert converted(Net(body))(split(batch())).tolist() == body(None, batch()).tolist()


def test_a_compiled_module_runs_as_it_was_written():
    def backend(graph, inputs):
        raise AssertionError("it was compiled")

    def net():
        return Net(lambda self, x: self.linear(x).relu())

    in_place = net()
    in_place.compile(backend=backend)
    for module in (torch.compile(net(), backend=backend), in_place):
        model = flow.distribute(flow.from_torch(nn.Sequential(module)), flow.placement.all("cpu"))
        assert_close(model(split(batch())), net()(batch()))
    model[0].compile(backend=backend)
    seen = []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    assert_close(model(split(batch())), net()(batch()))
    assert seen == [1]


def test_a_torchscript_module_is_refused():
    with pytest.raises(TypeError, match="0 is a TorchScript module"):
        flow.from_torch(nn.Sequential(torch.jit.trace(nn.Linear(4, 4), batch())))


def test_a_shared_module_without_state_still_serves_pytorch():
    activation = nn.GELU()
    flow.from_torch(nn.Sequential(nn.Linear(4, 4), activation))
    x = batch().requires_grad_()
    activation(x).sum().backward()
    assert x.grad is not None


def test_seeding_inside_a_module_seeds_distrt():
    def body(self, x):
        torch.manual_seed(3)
        first, saved = torch.rand_like(x), torch.get_rng_state()
        with torch.random.fork_rng():
            second = torch.rand_like(x)
        third = torch.rand_like(x)
        torch.set_rng_state(saved)
        return first, second, third, torch.rand(5, 4, generator=torch.default_generator)

    model, before = converted(Net(body)), torch.get_rng_state()
    draws = [each.tolist() for _ in range(2) for each in model(split(batch()))]
    assert draws[:4] == draws[4:] and draws[0] != draws[1] == draws[2] == draws[3]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_pytorch_generator_decides_the_draws_and_advances():
    generator = torch.Generator()
    model = converted(Net(lambda self, x: x + torch.rand(4, generator=generator)))

    def two_draws(seed):
        generator.manual_seed(seed)
        return [model(split(batch())).tolist() for _ in range(2)]

    first = two_draws(1)
    assert first[0] != first[1] and first == two_draws(1) != two_draws(2)
