"""Programs and pickles of every release keep working. record.py makes the files."""

import json
import pickle
import pkgutil
from inspect import Parameter
from pathlib import Path

import pytest

import distrt as flow
from tests.releases import record
from tests.releases.objects import objects, train

every_release = pytest.mark.parametrize(
    "folder",
    sorted(path.parent for path in Path(__file__).parent.glob("*/api.json")),
    ids=lambda folder: folder.name,
)
STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def stored(folder, part):
    return json.loads((folder / "api.json").read_text())[part]


def parsed(text):
    """From each parameter's name to its position, kind and default."""
    parts = [word.partition(":")[::2] for word in text.split()]
    return {name: (n, int(rest[0]), rest[1:]) for n, (name, rest) in enumerate(parts)}


def takes_every_call(new, old):
    new, old = parsed(new), parsed(old)
    for name, (position, kind, default) in old.items():
        # No call has the name of a starred or a positional-only parameter.
        if kind in STARRED:
            name = next((n for n, each in new.items() if each[1] == kind), name)
        elif kind == Parameter.POSITIONAL_ONLY:
            name = next((n for n, each in new.items() if each[0] == position), name)
        new_position, new_kind, new_default = new.pop(name, (None, None, None))
        is_widened = new_kind == Parameter.POSITIONAL_OR_KEYWORD and kind not in STARRED
        has_moved = kind <= Parameter.VAR_POSITIONAL and new_position != position
        if not (new_kind == kind or is_widened) or has_moved or default not in ("", new_default):
            return False
    return all(default or kind in STARRED for _, kind, default in new.values())


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("x:1 dim:1=0 out:3=None", True),
        ("x:1=1 dim:1=0", True),
        ("input:1 dim:1=0", False),
        ("x:1 dim:1=1", False),
        ("x:1 dim:3=0", False),
        ("x:1 out:1=None dim:1=0", False),
        ("x:1 dim:1=0 out:3", False),
        ("x:1", False),
    ],
)
def test_a_changed_signature_is_noticed(new, is_kept):
    assert takes_every_call(new, "x:1 dim:1=0") == is_kept


@every_release
def test_public_names_take_the_calls_that_they_took(folder):
    changed = {}
    for path, old in stored(folder, "signatures").items():
        new = record.parameters(pkgutil.resolve_name(path))
        if old is not None and (new is None or not takes_every_call(new, old)):
            changed[path] = old, new
    assert not changed


@every_release
def test_commands_keep_their_flags(folder):
    for command, flags in stored(folder, "flags").items():
        assert set(flags) <= set(record.flags(command))


@every_release
def test_a_pickle_finds_each_public_class_and_function(folder):
    for path, home in stored(folder, "homes").items():
        module, name = home.split(":")
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is pkgutil.resolve_name(path), path


def attributes(value, seen):
    """The types and the attributes' names of an object, and of all that it holds."""
    if id(value) in seen or isinstance(value, type):
        return None
    seen[id(value)] = value
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return type(value), [attributes(each, seen) for each in items]
    if not type(value).__module__.startswith("distrt"):
        return None
    found = sorted(getattr(value, "__dict__", {}).items())
    return type(value), {name: attributes(each, seen) for name, each in found}


@every_release
def test_pickles_open_whole_and_training_goes_on(folder):
    old, new = map(
        pickle.loads, [(folder / "objects.pickle").read_bytes(), pickle.dumps(objects())]
    )
    for name in old:
        assert attributes(old[name], {}) == attributes(new[name], {}), name
    assert (old["parameter"].tolist(), old["parameter"].requires_grad) == ([1.5, -2], True)
    assert flow.rand(2, generator=old["generator"]).equal(flow.rand(2, generator=new["generator"]))
    assert sorted(x for (batch,) in old["loader"] for x in batch.tolist()) == [0, 1, 2, 3, 4]
    old["trainings"]["AdamW"][1].load_state_dict(old["optimizer state"])
    for name, training in old["trainings"].items():
        losses = [[train(*each) for _ in range(3)] for each in (training, new["trainings"][name])]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4), name
