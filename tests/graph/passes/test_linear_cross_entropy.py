"""A graph runs a linear layer and its cross-entropy in chunks, and gives what eager gives."""

import functools
import tracemalloc

import numpy as np
import pytest

import distrt as flow
from tests.graph.graphs import graph_of
from tests.graph.heads import (
    AGAIN,
    BATCH,
    CLASSES,
    EARLY,
    FORMS,
    LENGTH,
    SPLIT,
    WIDTH,
    Model,
    batch,
    chunked,
    chunks_of_eight,
    compare,
    flat,
    masked_mean,
    shifted,
)
from tests.layouts import WORLD, B, S, everywhere, make, placements

F, nn = flow.nn.functional, flow.nn


@pytest.fixture
def small_chunks():
    with chunks_of_eight():
        yield


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", [None, flow.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_the_forms_that_people_write(form, dtype):
    loss, expected = FORMS[form]
    assert compare(Model(loss), dtype=dtype) == expected


@pytest.mark.usefixtures("small_chunks")
def test_float16_waits_for_the_loss_scale():
    assert compare(Model(shifted), dtype=flow.float16) == AGAIN


@pytest.mark.usefixtures("small_chunks")
def test_a_batch_without_labels_has_gradients_of_zero():
    tokens, labels = batch(0)
    assert compare(Model(shifted), batches=[(tokens, labels * 0 - 100)]) == EARLY


def z_loss(m, x, y):
    logits = m.head(x)
    return flat(logits, y) + logits.logsumexp(-1).square().mean()


def overwritten(m, x, y):
    logits = m.head(x)
    logits[..., 0] = -5.0
    return flat(logits, y)


def hooked(m, x, y):
    logits = m.head(x)
    logits.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return flat(logits, y)


def input_changed_afterwards(m, x, y):
    with flow.no_grad():
        logits = m.head(x)
        x.zero_()
        return flat(logits, y) + x.sum()


DECLINED = {
    "z loss": z_loss,
    "overwritten": overwritten,
    "hooked": hooked,
    "input changed": input_changed_afterwards,
    "temperature": lambda m, x, y: flat(m.head(x) / 2, y),
    "some classes": lambda m, x, y: F.cross_entropy(m.head(x)[..., :30].mT, y.clamp(max=29)),
    "classes regrouped": lambda m, x, y: F.cross_entropy(m.head(x).view(BATCH, -1, LENGTH), y),
    "loss over time": lambda m, x, y: F.cross_entropy(m.head(x), y[:, :1].expand(-1, 37) % 6),
    "rounded": lambda m, x, y: flat(m.head(x).bfloat16().float(), y),
    "added per row": lambda m, x, y: flat(x @ m.table.weight.T + m.table.weight[:, :1].T, y),
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("form", DECLINED)
def test_logits_that_are_changed_or_needed_are_left_alone(form):
    assert compare(Model(DECLINED[form])) == []


@pytest.mark.usefixtures("small_chunks")
def test_logits_that_are_returned_are_left_alone():
    head, x, labels = nn.Linear(WIDTH, CLASSES), flow.randn(72, WIDTH), flow.arange(72) % CLASSES

    def build(x, labels):
        logits = head(x)
        F.cross_entropy(logits, labels).backward()
        return logits

    graph = graph_of(build, head)
    assert flow.equal(graph(x, labels), head(x))
    assert chunked(graph) == []


@pytest.mark.usefixtures("small_chunks")
def test_a_bad_label_still_raises():
    tokens, labels = batch(0)
    with pytest.raises(IndexError, match="target 37 is out of bounds"):
        compare(Model(shifted), batches=[(tokens, labels), (tokens, labels * 0 + CLASSES)])


@pytest.mark.mpi
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("form", ["shifted", "transpose", "smoothing", "matmul and bias"])
@pytest.mark.parametrize("splits_classes", [False, True])
def test_on_shards(form, splits_classes):
    for placement in placements():
        *outer, _ = by_sample = (S(0),) * placement.ranks.ndim
        by_class = (*[B] * len(outer), S(0))
        sbp = {"table.weight": by_class, "head.bias": by_class} if splits_classes else {}
        data = (*outer, B) if splits_classes else by_sample
        model = flow.distribute(Model(FORMS[form][0]), placement, sbp)
        convert = functools.partial(make, sbp=data, placement=placement)
        found = compare(model, convert, batches=[batch(0, (2 * BATCH, LENGTH))])
        if flow.env.get_rank() in placement.ranks:
            assert found == (SPLIT if splits_classes else EARLY)


@pytest.mark.mpi
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("sequences", [1, WORLD + 1])
def test_uneven_and_empty_shards(sequences):
    model = flow.distribute(Model(FORMS["transpose"][0]), everywhere())
    found = compare(model, lambda x: make(x, S(0)), batches=[batch(0, (sequences, LENGTH))])
    assert found == (EARLY if flow.env.get_rank() < sequences else [])


@pytest.mark.mpi
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", [None, flow.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["shifted", "matmul", "function"])
def test_a_weight_that_zero_gathers_again_for_backward(form, dtype):
    model = flow.distribute(Model(FORMS[form][0]), everywhere())
    nn.parallel.enable_zero(model, flow.optim.SGD(model.parameters(), 0.1), stage=3)
    assert compare(model, lambda x: make(x, S(0)), dtype, batches=[batch(0)]) == EARLY


@pytest.mark.mpi
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("zero_stage", [0, 3])
def test_the_function_on_split_classes(zero_stage):
    placement = placements()[-1]
    outer = placement.ranks.ndim - 1
    by_class = {"table.weight": (*[B] * outer, S(0))}
    model = flow.distribute(Model(FORMS["function"][0]), placement, by_class)
    if zero_stage and outer:
        nn.parallel.enable_zero(model, flow.optim.SGD(model.parameters(), 0.1), stage=zero_stage)
    compare(model, lambda x: make(x, (*[S(0)] * outer, B), placement), batches=[batch(0)])


@pytest.mark.usefixtures("small_chunks")
def test_few_logits_are_not_computed_twice():
    assert compare(Model(masked_mean), batches=[batch(0, (4, LENGTH))]) == []


@pytest.mark.usefixtures("small_chunks")
def test_training_in_micro_batches():
    models = Model(shifted), Model(shifted)
    optimizers = [flow.optim.SGD(model.parameters(), 0.5) for model in models]

    def build(tokens, labels):
        models[0](tokens, labels).backward()

    graph = graph_of(build, models[0], optimizer=optimizers[0])
    graph.config.set_gradient_accumulation_steps(2)
    for seed in range(3):
        inputs = [flow.tensor(each) for each in batch(seed)]
        graph(*inputs)
        optimizers[1].zero_grad()
        for halves in zip(*(each.chunk(2) for each in inputs), strict=True):
            (models[1](*halves) / 2).backward()
        optimizers[1].step()
    assert chunked(graph) == EARLY
    for got, wanted in zip(*(model.parameters() for model in models), strict=True):
        np.testing.assert_allclose(got.detach().numpy(), wanted.detach().numpy(), atol=1e-5)


def test_a_step_never_holds_all_the_logits():
    shape, classes = (8, 513), 4096
    model = Model(
        lambda m, x, y: F.cross_entropy(m.head(x)[:, :-1].reshape(-1, classes), y[:, 1:].flatten()),
        classes=classes,
    )
    graph = graph_of(lambda *inputs: model(*inputs).backward(), model)
    inputs = [flow.tensor(each) for each in batch(0, shape, classes)]
    graph(*inputs)
    tracemalloc.start()
    try:
        graph(*inputs)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.3 * 4096 * classes * 4
