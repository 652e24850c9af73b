"""Public classes and functions report a public module, and Python's tools still work on them."""

import dataclasses
import doctest
import inspect
import pickle
import pkgutil
import sys
import typing

import pytest

import distrt as flow
from distrt._public_names import defining_modules
from scripts.api_docs import public_modules, public_names

EXPORTS = {
    f"{module.__name__}.{name}": value
    for module in public_modules()
    for name in public_names(module)
    if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(value)
}


def test_no_export_reports_a_private_module():
    assert [path for path, value in EXPORTS.items() if "._" in value.__module__] == []


@pytest.mark.parametrize(
    "path",
    [
        "distrt.Tensor",
        "distrt.device",
        "distrt.distribute",
        "distrt.dtype",
        "distrt.placement",
        "distrt.autograd.function.Function",
        "distrt.nn.Linear",
        "distrt.nn.functional.gelu",
        "distrt.optim.AdamW",
        "distrt.sbp.sbp",
        "distrt.utils.data.DataLoader",
        "distrt.utils.data.transforms.Resize",
    ],
)
def test_an_export_reports_its_usual_name(path):
    value = pkgutil.resolve_name(path)
    assert f"{value.__module__}.{value.__qualname__}" == path


def test_exports_pickle():
    for path, value in EXPORTS.items():
        assert pickle.loads(pickle.dumps(value)) is value, path


def test_instances_of_renamed_classes_pickle():
    values = [flow.placement.all("cpu"), flow.device("cpu"), flow.float16, flow.sbp.split(1)]
    assert pickle.loads(pickle.dumps(values)) == values


def test_functions_and_methods_have_their_source():
    assert "def distribute(" in inspect.getsource(flow.distribute)
    assert "def forward(" in inspect.getsource(flow.nn.Linear.forward)


def test_type_hints_resolve():
    @dataclasses.dataclass(eq=False)
    class Block(flow.nn.Module):
        width: int

    hints = typing.get_type_hints(Block)
    assert (hints["width"], hints["training"]) == (int, bool)
    assert typing.get_type_hints(flow.debug.Transfer)["nbytes"] is int


def test_doctest_finds_each_example_in_the_module_that_defines_it():
    finder = doctest.DocTestFinder()
    found = {
        (name, test.docstring)
        for name in set(defining_modules.values())
        for test in finder.find(sys.modules[name])
    }
    for value in (flow.nn.Linear, flow.placement, flow.placement.all, flow.distribute):
        home = defining_modules.get(value, value.__module__)
        assert (home, value.__doc__) in found
    assert not [test for test in finder.find(flow.nn) if test.name == "distrt.nn.Linear"]
