"""On a GPU, weights are cast and laid out for cuDNN once per step."""

import numpy as np
import pytest

import distrt as flow
from distrt._backends.cuda import cuda_backend
from distrt._backends.cuda.arrays import is_channels_last
from distrt._backends.cuda.tuned import convolution
from distrt._core.dispatch.autocast import empty_weight
from tests.cuda.captures import Trainer, compare, rows
from tests.graph.graphs import instructions

FILTER = 8, 8, 3, 3


def images(step):
    return rows(step, 4, 8 * 25).reshape(4, 8, 5, 5)


def model():
    flow.manual_seed(0)
    layers = flow.nn.Conv2d(8, 8, 1), flow.nn.Conv2d(8, 8, 3), flow.nn.ConvTranspose2d(8, 8, 3)
    return flow.nn.Sequential(*layers, flow.nn.Linear(5, 4)).cuda()


@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize("low", [None, flow.bfloat16], ids=str)
def test_training_as_a_graph(cuda, low, pieces):
    def change_a_weight(trainer, step):
        trainer.model[1].weight.data.mul_(0.75)

    options = {"autocast": low, "pieces": pieces, "tolerance": 2e-3 if low else 1e-4}
    outcome = compare([], model(), images, steps=4, between=change_a_weight, **options)
    graph = outcome.trainer.graph
    assert instructions(graph).count("prepare weights") == 1
    assert "cast($" not in repr(graph)


@pytest.mark.nvidia
@pytest.mark.parametrize(("is_graph", "low"), [(True, False), (True, True), (False, True)])
def test_cudnn_gets_filters_that_need_no_reordering(cuda, monkeypatch, is_graph, low):
    trainer = Trainer(model(), is_graph, autocast=flow.bfloat16 if low else None)
    trainer(images(0))
    given, packed = [], convolution.packed
    monkeypatch.setattr(convolution, "packed", lambda x: given.append(x) or packed(x))
    trainer(images(1))
    assert [is_channels_last(x) for x in given if x.shape == FILTER] == [True] * 4


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16], ids=str)
def test_copying_many_arrays_casts_and_reorders_them(cuda, dtype):
    backend, random = cuda_backend(0), np.random.default_rng(0)
    shapes = [(3,), (0, 4), (9, 1001), (5, 6, 3, 2), (2, 3, 1, 5)]
    values = [random.standard_normal(shape, np.float32) for shape in shapes]
    targets = [empty_weight(backend, shape, dtype, len(shape) == 4) for shape in shapes]
    backend.copy_each(targets, list(map(backend.from_host, values)))
    for target, expected in zip(targets, values, strict=True):
        assert backend.to_host(target).tobytes() == expected.astype(dtype._numpy).tobytes()
