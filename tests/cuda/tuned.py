"""Comparing a family of tuned kernels with the plain formulas, on the same device."""

import contextlib
import functools
import os
from unittest import mock

import numpy as np

import distrt as flow
from distrt._backends.plans import forget_plans
from distrt._backends.registry import Factory

#: By the result's dtype: a few roundings, or for half precision the last place or two.
TOLERANCES = {flow.float64: 1e-10, flow.float32: 2e-5, flow.float16: 2e-3, flow.bfloat16: 1.6e-2}


@contextlib.contextmanager
def _replanned(patch):
    forget_plans()
    try:
        with patch:
            yield
    finally:
        forget_plans()


def switched_off(*paths):
    """A context in which these paths are off as well."""
    names = ",".join([*paths, os.environ.get("DISTRT_CUDA_OFF", "")])
    return _replanned(mock.patch.dict(os.environ, DISTRT_CUDA_OFF=names))


def intercepting(family, replacement):
    """A context in which `replacement(build, *arguments)` stands for a family's factories."""
    call = Factory.__call__

    def intercepted(factory, *arguments):
        if (factory.device_type, factory.family) != ("cuda", family):
            return call(factory, *arguments)
        return replacement(functools.partial(call, factory), *arguments)

    return mock.patch.object(Factory, "__call__", intercepted)


def declining(family):
    """A context in which a family builds no kernel, although its switch is on."""
    return intercepting(family, lambda *_: None)


@contextlib.contextmanager
def watching(family):
    """A context that gives a list, to which each call of a tuned kernel adds its op's name."""
    calls = []

    def watched(build, *arguments):
        kernel = build(*arguments)

        def run(*shards):
            calls.append(arguments[0].name)
            return kernel(*shards)

        is_for_one_op = len(arguments) == 2
        return run if kernel and is_for_one_op else kernel

    with _replanned(intercepting(family, watched)):
        yield calls


@contextlib.contextmanager
def solved_by_cudnn():
    """A context that gives the set of nodes that cuDNN, real or not, has run and not declined."""
    from distrt._backends.cuda.cudnn import Routine

    nodes, call = set(), Routine.__call__

    def watched(routine, *shards):
        if done := call(routine, *shards):
            nodes.add(routine.problem.node)
        return done

    with mock.patch.object(Routine, "__call__", watched):
        yield nodes


def _results(function, inputs):
    flow.manual_seed(0)
    tensors = [flow.tensor(x, device="cuda") if isinstance(x, np.ndarray) else x for x in inputs]
    results = function(*tensors)
    results = results if isinstance(results, list | tuple) else [results]
    return [result.detach().cpu() for result in results]


def compare(family, function, *inputs, ran=None, rtol=None, atol=None):
    """Call `function` with the family on and off, and return the tuned results as NumPy arrays.

    NumPy arrays among `inputs` become new CUDA tensors for each call, and `function` returns one
    tensor or several. `ran` names the ops whose tuned kernels must be called; by default any will
    do, and with `()` none may be.
    """
    with watching(family) as calls:
        tuned = _results(function, inputs)
    if ran is None:
        assert calls, f"no tuned kernel of {family} ran"
    else:
        assert set(ran) <= set(calls) and bool(ran) == bool(calls), f"these ran: {calls}"
    with switched_off(family):
        plain = _results(function, inputs)

    for index, (got, wanted) in enumerate(zip(tuned, plain, strict=True)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"result {index}"
        usual, got, wanted = TOLERANCES.get(got.dtype), got.numpy(), wanted.numpy()
        if usual is None:
            np.testing.assert_array_equal(got, wanted, err_msg=f"result {index}")
            continue
        np.testing.assert_allclose(
            got.astype(np.float64),
            wanted.astype(np.float64),
            rtol=usual if rtol is None else rtol,
            atol=usual if atol is None else atol,
            err_msg=f"result {index}",
        )
    return [result.numpy() for result in tuned]
