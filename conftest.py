"""Gives the doctests the names that their examples use."""

import numpy as np
import pytest

import distrt


@pytest.fixture(autouse=True, scope="session")
def _doctest_names(doctest_namespace):
    doctest_namespace.update(flow=distrt, np=np)
