"""The real and the fake transport both implement the one interface."""

import inspect

import pytest

from distrt._transport.fake import FakeTransport
from distrt._transport.interface import Transport
from distrt._transport.mpi import MpiTransport


def parameters(method):
    return [(p.name, p.default) for p in inspect.signature(method).parameters.values()]


@pytest.mark.parametrize("implementation", [MpiTransport, FakeTransport])
def test_an_implementation_has_exactly_the_methods_of_the_interface(implementation):
    assert {name for name in vars(implementation) if name[0] != "_"} == set(
        Transport.__abstractmethods__
    )
    transport = implementation()
    for name in Transport.__abstractmethods__:
        assert parameters(getattr(transport, name)) == parameters(getattr(Transport, name))[1:]
