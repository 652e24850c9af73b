"""Lets doctest find the examples of public names, and gives them the names that they use."""

import doctest
from types import FunctionType

import numpy as np
import pytest

import distrt
from distrt._public_names import defining_modules

_from_module = doctest.DocTestFinder._from_module


def _is_defined_in(finder, module, value):
    """Doctest goes by `__module__`, where public classes and functions report a public module."""
    home = defining_modules.get(value) if isinstance(value, type | FunctionType) else None
    if home is None or module is None:
        return _from_module(finder, module, value)
    return home == module.__name__


doctest.DocTestFinder._from_module = _is_defined_in


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(flow=distrt, np=np)
