"""Random numbers: the stream, its independence of the layout, and the distributions."""

import itertools
import math

import numpy as np
import pytest

import distrt as flow
from distrt._ops.creation import philox as stream
from tests.jobs import run_job
from tests.layouts import (
    RANK,
    WORLD,
    B,
    P,
    S,
    assert_same_on_all_ranks,
    everywhere,
    make,
    placements,
    sbps,
    transfers,
)

F = flow.nn.functional
ONES = 0xFFFFFFFF


@pytest.fixture(autouse=True)
def _seeded():
    flow.manual_seed(7)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 4, (ONES,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    assert stream.philox(counter, key) == expected
    words = stream.philox([np.full(3, word, np.uint64) for word in counter], key)
    assert np.stack(words, 1).tolist() == [list(expected)] * 3


def test_element_i_takes_word_i_mod_4_of_block_i_div_4():
    flow.manual_seed(5 << 32 | 9)
    flow.rand(1)
    words = [stream.philox((i // 4, 0, 1, 0), (9, 5))[i % 4] for i in range(15)]
    assert flow.rand(3, 5).flatten().tolist() == [(word >> 8) / 2**24 for word in words]
    words = [stream.philox((i // 4, 0, 2, 0), (9, 5))[i % 4] for i in range(15)]
    assert F.dropout(flow.ones(15), 0.75).tolist() == [4 * (word >= 3 << 30) for word in words]


def draws(weights, **at):
    """One of every kind of draw. `weights` is a 5x7 tensor of probabilities."""
    flow.manual_seed(11)
    results = [
        flow.randn(5, 7, **at),
        F.dropout(weights, 0.5),
        flow.rand(3, 8, 2, dtype=flow.float64, **at),
        flow.randn(1, 3, dtype=flow.bfloat16, **at),
        flow.randint(-(2**40), 2**40, (5, 7), **at),
        flow.randint_like(weights, 9),
        flow.randn_like(weights),
        flow.normal(1, 2, (2, 6), **at),
        flow.normal(weights, weights),
        weights.clone().uniform_(-1, 2),
        weights.clone().exponential_(),
        weights.clone().random_(5),
        weights.clone().bernoulli_(0.5),
        weights.bernoulli(),
        weights.multinomial(3),
        weights.multinomial(9, replacement=True),
        F.dropout1d(weights, 0.5),
    ]
    return [result.tolist() for result in results]


WEIGHTS = (np.arange(1, 36, dtype=np.float32) / 64).reshape(5, 7)


@pytest.mark.mpi
def test_every_layout_draws_what_one_process_does():
    expected = draws(flow.tensor(WEIGHTS))
    for placement in placements():
        for sbp in sbps(2, placement):
            found = draws(make(WEIGHTS, sbp, placement), placement=placement, sbp=sbp)
            assert found == expected, (placement, sbp)


@pytest.mark.mpi
@pytest.mark.parametrize("shape", [(3, 5, 9), (2, 6, 8), (131,), (2, 70)])
def test_chunks_do_not_show(shape, monkeypatch):
    expected = flow.randn(shape).tolist()
    monkeypatch.setattr(stream, "_HOST_CHUNK", 24)
    placement = placements()[-1]
    for sbp in sbps(len(shape), placement):
        flow.manual_seed(7)
        assert flow.randn(shape, placement=placement, sbp=sbp).tolist() == expected, sbp


@pytest.mark.mpi
def test_randperm_is_one_permutation_in_every_layout():
    expected = flow.randperm(11).tolist()
    assert expected != sorted(expected) == list(range(11))
    for sbp in (B, P, S(0)):
        flow.manual_seed(7)
        assert flow.randperm(11, placement=everywhere(), sbp=sbp).tolist() == expected


@pytest.mark.mpi
def test_global_draws_follow_rank_0_and_ignore_local_ones():
    flow.manual_seed(0)
    expected = [flow.rand(4).tolist() for _ in range(3)]
    flow.manual_seed(RANK)
    first = flow.rand(4, placement=everywhere(), sbp=B)
    for _ in range(RANK):
        flow.rand(4)
    second = flow.rand(4, placement=flow.placement("cpu", [WORLD - 1]), sbp=B)
    third = flow.rand(4, placement=everywhere(), sbp=B)
    assert [first.to_local().tolist(), second.tolist(), third.to_local().tolist()] == expected


@pytest.mark.mpi
def test_replicas_stay_identical_when_each_rank_has_its_own_seed():
    flow.manual_seed(RANK)
    layer = flow.nn.Linear(3, 2).to_global(everywhere(), B)
    x = flow.randn(5, 3, placement=everywhere(), sbp=S(0))
    F.dropout(layer(x)).sum().backward()
    flow.optim.SGD(layer.parameters(), lr=0.1).step()
    assert_same_on_all_ranks(layer.weight.to_local().tolist())


def test_ranks_whose_draw_counts_differ_get_an_error():
    job = run_job(
        """
        import distrt as flow

        at = {"placement": flow.placement.all("cpu"), "sbp": flow.sbp.split(0)}
        for _ in range(1 + flow.env.get_rank()):
            flow.rand(4, **at)
        print("joined", flow.rand(4, **at).tolist())
        """,
        2,
    )
    assert job.returncode != 0 and "DivergenceError" in job.stderr
    assert "joined" not in job.stdout


@pytest.mark.mpi
@pytest.mark.parametrize("is_global", [False, True])
def test_a_saved_state_repeats_the_draws(is_global):
    at = {"placement": everywhere(), "sbp": S(0)} if is_global else {}
    flow.manual_seed(-1 - RANK)
    for _ in range(2):
        saved, first = flow.get_rng_state(), flow.rand(5, **at).tolist()
        assert flow.rand(5, generator=flow.Generator().set_state(saved), **at).tolist() == first
        assert flow.rand(5, **at).tolist() != first
        flow.set_rng_state(saved)
        assert flow.rand(5, **at).tolist() == first


def test_a_generator_leaves_the_default_stream_alone():
    before = flow.get_rng_state().tolist()
    flow.randn(3, generator=flow.Generator())
    assert flow.get_rng_state().tolist() == before
    with pytest.raises(RuntimeError, match="bytes"):
        flow.set_rng_state(flow.zeros(5056, dtype=flow.uint8))


def rows(*last):
    return make([[0.5, 0.5]] * 4 + [list(last)], S(0))


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: flow.rand_like(x, dtype=flow.int64), RuntimeError, "floating"),
        (lambda x: flow.rand_like(x, generator=3), TypeError, "Generator"),
        (lambda x: flow.randint_like(x, 3, 3), RuntimeError, "less than"),
        (lambda x: flow.randint_like(x, 300, dtype=flow.uint8), RuntimeError, "255"),
        (lambda x: flow.randint(0, 3), TypeError, "size"),
        (lambda x: flow.randperm(300, dtype=flow.bfloat16), RuntimeError, "256"),
        (lambda x: x.uniform_(2, 1), RuntimeError, "in order"),
        (lambda x: x.normal_(0, -1), RuntimeError, "negative"),
        (lambda x: x.exponential_(0), RuntimeError, "positive"),
        (lambda x: x.bernoulli_(1.5), RuntimeError, "1.5"),
        (lambda x: x.requires_grad_().normal_(), RuntimeError, "leaf"),
        (lambda x: F.dropout(x, 1.5), ValueError, "1.5"),
        (lambda x: F.dropout(x.long()), RuntimeError, "floating"),
        (lambda x: x.multinomial(3), RuntimeError, "3 samples from 2"),
        (lambda x: rows(0.5, 1.5).bernoulli(), RuntimeError, "between 0 and 1"),
        (lambda x: rows(0.5, math.nan).bernoulli(), RuntimeError, "between 0 and 1"),
        (lambda x: rows(1.0, -1.0).multinomial(1), RuntimeError, "negative"),
        (lambda x: rows(1.0, math.inf).multinomial(1), RuntimeError, "inf"),
        (lambda x: rows(0.0, 0.0).multinomial(1, True), RuntimeError, "at least 1"),
        (lambda x: rows(0.0, 1.0).multinomial(2), RuntimeError, "at least 2"),
        (lambda x: flow.normal(x, rows(1.0, -1.0)), RuntimeError, "negative"),
    ],
)
def test_a_bad_call_raises_on_every_rank_and_takes_no_draw(call, error, words):
    before = flow.get_rng_state().tolist()
    with pytest.raises(error, match=words):
        call(rows(0.5, 0.5))
    assert flow.get_rng_state().tolist() == before


N = 100_000


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda: flow.rand(N), lambda v: v),
        (lambda: flow.rand(N, dtype=flow.float64), lambda v: v),
        (lambda: flow.empty(N).uniform_(-1, 3), lambda v: (v + 1) / 4),
        (lambda: flow.randn(N), lambda v: (1 + math.erf(v / math.sqrt(2))) / 2),
        (
            lambda: flow.empty(N).double().normal_(2, 3),
            lambda v: (1 + math.erf((v - 2) / 18**0.5)) / 2,
        ),
        (lambda: flow.empty(N).exponential_(4), lambda v: 1 - math.exp(-4 * v)),
        (lambda: flow.randint(-(2**63), 2**63, (N,)), lambda v: v / 2**64 + 0.5),
        (lambda: flow.randint(3 << 30, (N,)), lambda v: v / (3 << 30)),
    ],
)
def test_continuous_distributions(draw, cdf):
    values = np.array([cdf(value) for value in draw().tolist()])
    # The Kolmogorov-Smirnov bound at one in a thousand, and no link between neighbours.
    assert np.abs(np.sort(values) - np.linspace(0, 1, N)).max() < 1.95 / math.sqrt(N)
    for lag in (1, 2, 4):
        assert abs(np.corrcoef(values[:-lag], values[lag:])[0, 1]) < 4 / math.sqrt(N)


def assert_frequencies(values, chances):
    counts, chances = np.bincount(values.long().numpy(), minlength=len(chances)), np.array(chances)
    spread = np.sqrt(counts.sum() * chances * (1 - chances))
    assert (np.abs(counts - counts.sum() * chances) <= 4 * spread).all(), counts


def test_discrete_distributions():
    weights = flow.tensor([0.0, 1.0, 0.0, 3.0, 4.0, 0.0])
    assert_frequencies(flow.randint(1, 4, (N,)), [0, 1 / 3, 1 / 3, 1 / 3])
    assert_frequencies(flow.empty(N, dtype=flow.bool).random_(), [0.5, 0.5])
    assert_frequencies(flow.empty(N, dtype=flow.int8).random_(126, None) - 126, [0.5, 0.5])
    assert_frequencies(flow.tensor(np.full(2, 1e308)).multinomial(N, True), [0.5, 0.5])
    assert_frequencies(flow.empty(N).bernoulli_(0.2), [0.8, 0.2])
    assert_frequencies(flow.full((N,), 0.9).bernoulli(), [0.1, 0.9])
    assert_frequencies(F.dropout(flow.full((N,), 0.75), 0.25), [0.25, 0.75])
    assert_frequencies(weights.multinomial(N, True), [0, 1 / 8, 0, 3 / 8, 4 / 8, 0])
    pairs = weights.expand(20_000, 6).multinomial(2)
    chances = np.zeros((6, 6))
    for first, second in itertools.permutations([1, 3, 4], 2):
        chances[first, second] = first / 8 * second / (8 - first)
    assert_frequencies(pairs[:, 0] * 6 + pairs[:, 1], chances.ravel())


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16])
def test_uniform_never_reaches_its_upper_bound(dtype):
    assert flow.rand(N, dtype=dtype).max().item() == 1 - flow.finfo(dtype).eps / 2
    assert flow.empty(N, dtype=dtype).uniform_(-3, -1).max().item() < -1


@pytest.mark.mpi
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("sbp", [B, P, S(0), S(1)])
def test_dropout_moves_nothing_and_its_gradient_has_its_mask(sbp, inplace):
    x = make(WEIGHTS, sbp, requires_grad=True)
    with transfers() as moved:
        y = F.dropout(x.clone(), 0.5, inplace=inplace)
    assert not moved and y.sbp == (sbp,)
    mask = y.numpy() / WEIGHTS
    assert set(mask.flat) == {0, 2}
    (first,) = flow.autograd.grad((y * y).sum(), x, create_graph=True)
    first.sum().backward()
    np.testing.assert_allclose(first.numpy(), 2 * mask**2 * WEIGHTS, rtol=1e-6)
    np.testing.assert_allclose(x.grad.numpy(), 2 * mask**2, rtol=1e-6)


@pytest.mark.parametrize(
    ("drop", "shape"),
    [(F.dropout1d, (4, 9, 5)), (F.dropout2d, (4, 9, 2, 3)), (F.dropout3d, (4, 9, 2, 1, 3))],
)
def test_channels_are_dropped_whole(drop, shape):
    channels = drop(flow.ones(shape), 0.5).numpy().reshape(4, 9, -1)
    assert (channels == channels[..., :1]).all() and set(channels.flat) == {0, 2}
    assert len({sample.tobytes() for sample in channels}) == 4
