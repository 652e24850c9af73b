"""Logical strides against PyTorch's real ones."""

import random

import torch

from distrt._layout import strides


def random_view(rng, shape):
    order = rng.sample(range(len(shape)), len(shape))
    base = torch.empty([2 * shape[dim] for dim in order])
    cuts = [rng.choice([slice(None, None, 2), slice(shape[dim])]) for dim in order]
    view = base[tuple(cuts)] if rng.random() < 0.4 else torch.empty([shape[d] for d in order])
    view = view.permute([order.index(dim) for dim in range(len(shape))])
    return view[:1].expand(shape) if rng.random() < 0.2 else view


def significant(shape, steps):
    return [step for size, step in zip(shape, steps, strict=True) if size > 1]


def test_a_reshape_is_a_view_exactly_when_pytorchs_is():
    rng = random.Random(0)
    shapes = [(24,), (2, 12), (6, 4), (2, 3, 4), (4, 1, 6), (2, 3, 2, 2), (1, 12, 2), (3, 8, 1)]
    verdicts = set()
    for _ in range(1500):
        shape, target = rng.choices(shapes, k=2)
        source = random_view(rng, shape)
        result = source.reshape(target)
        found = strides.reshaped(shape, source.stride(), target)
        verdicts.add(found is None)
        assert (found is not None) == (result.data_ptr() == source.data_ptr())
        if found is not None:
            assert significant(target, found) == significant(target, result.stride())
    assert verdicts == {True, False}


def test_an_elementwise_result_follows_its_operands():
    rng = random.Random(0)
    for _ in range(1500):
        shape = rng.choice([(2, 3), (2, 3, 4), (3, 1, 2), (2, 2, 3, 2)])
        first, second = random_view(rng, shape), random_view(rng, shape)
        if 1 in shape and 0 in first.stride() + second.stride():
            continue  # PyTorch lets the arbitrary stride of a size-1 dimension settle the order.
        found = strides.following(shape, [first.stride(), second.stride()])
        assert significant(shape, found) == significant(shape, (first + second).stride())
