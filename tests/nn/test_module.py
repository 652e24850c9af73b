"""Module, its hooks and the containers, in one process."""

import copy
import pickle
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch

import distrt as flow
from distrt import nn


def build(m):
    model = m.nn.Module()
    shared = m.nn.Linear(2, 2)
    model.body = m.nn.Sequential(OrderedDict(a=shared, drop=m.nn.Dropout(0.1), b=shared))
    model.gain = m.nn.Parameter(m.ones(2))
    model.heads = m.nn.ModuleDict({"z": m.nn.Linear(2, 3, bias=False), "y": m.nn.Embedding(3, 2)})
    model.heads["y"].weight = model.heads["z"].weight
    model.extra = m.nn.ParameterList([m.ones(1), m.nn.Parameter(m.ones(2))])
    model.register_buffer("count", m.zeros((), dtype=m.int64))
    model.register_buffer("scratch", m.zeros(2), persistent=False)
    model.mean = m.nn.Buffer(m.zeros(2))
    model.register_parameter("absent", None)
    return model


@pytest.mark.parametrize(
    "listing",
    [
        lambda model: model.named_parameters(),
        lambda model: model.named_parameters("p", recurse=False),
        lambda model: model.named_parameters(remove_duplicate=False),
        lambda model: model.named_buffers(),
        lambda model: model.named_modules(),
        lambda model: model.body.named_children(),
        lambda model: model.state_dict(prefix="p.").items(),
    ],
)
def test_names_and_their_order_are_pytorchs(listing):
    assert [n for n, _ in listing(build(flow))] == [n for n, _ in listing(build(torch))]


def test_repr_is_pytorchs():
    for name in ("body", "heads"):
        assert repr(build(flow).get_submodule(name)) == repr(build(torch).get_submodule(name))


def test_assignment_replaces_and_deletion_removes():
    layer = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="Parameter or None"):
        layer.weight = flow.ones(2, 2)
    layer.bias = None
    layer.note = "plain"
    layer.note = nn.Identity()
    layer._modules["note"] = replacement = nn.Flatten()
    assert layer.note is replacement is layer.get_submodule("note")
    assert list(layer.state_dict()) == ["weight"]
    layer.note = nn.Parameter(flow.ones(1))
    del layer.weight
    assert list(layer.state_dict()) == ["note"] and not list(layer.children())
    assert not hasattr(layer, "weight")


def test_bad_registrations():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.Identity()

    with pytest.raises(AttributeError, match=r"super\(\).__init__"):
        Forgetful()
    module = nn.Module()
    for name in ("a.b", "", "forward", "training"):
        with pytest.raises(KeyError):
            module.register_buffer(name, flow.ones(1))
    with pytest.raises(AttributeError, match="no module 'b'"):
        nn.ModuleDict({"a": module}).get_submodule("a.b")
    with pytest.raises(NotImplementedError, match="forward"):
        module(1)


def test_modes_and_gradients():
    model = build(flow).eval().requires_grad_(False)
    assert not any(m.training for m in model.modules())
    assert not any(p.requires_grad for p in model.parameters())
    visited = []
    model.body.apply(lambda module: visited.append(type(module).__name__))
    assert visited == ["Linear", "Dropout", "Sequential"]
    model.gain.grad = flow.ones(2)
    model.zero_grad(set_to_none=False)
    assert model.gain.grad.tolist() == [0, 0]
    model.zero_grad()
    assert model.gain.grad is None


def test_a_cast_keeps_parameters_and_integer_buffers():
    model = build(flow)
    gain, outside = model.gain, model.scratch
    gain.grad = flow.ones(2)
    model.half()
    assert model.gain is gain and gain.dtype == gain.grad.dtype == model.scratch.dtype == flow.half
    assert model.count.dtype == flow.int64 and outside.dtype == flow.float32
    with pytest.raises(TypeError, match="floating point"):
        model.to(flow.int32)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_ties_and_are_independent(duplicate):
    model = build(flow)
    twin = duplicate(model)
    nn.init.zeros_(model.gain)
    assert twin.gain.tolist() == [1, 1] and type(twin.gain) is nn.Parameter
    assert twin.body.a is twin.body.b and twin.heads.y.weight is twin.heads.z.weight
    assert list(twin.state_dict()) == list(model.state_dict())


def test_a_shallow_copy_has_its_own_members():
    layer = nn.Linear(1, 1)
    copy.copy(layer).other = nn.Parameter(flow.ones(1))
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_forward_hooks():
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda module, args: args[0] + 1)
    layer.register_forward_pre_hook(
        lambda module, args, kwargs: ((kwargs["x"] * 10,), {}), with_kwargs=True, prepend=True
    )
    with layer.register_forward_hook(lambda module, args, output: -output):
        assert layer(x=2) == -21
    assert layer(x=2) == 21


def test_only_always_call_hooks_see_a_failure():
    module, seen = nn.Module(), []
    module.register_forward_hook(lambda *_: seen.append("usual"))
    module.register_forward_hook(lambda *_: seen.append("always"), always_call=True)
    with pytest.raises(NotImplementedError):
        module()
    assert seen == ["always"]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("input_needs_grad", [True, False])
def test_backward_hooks_match_pytorch(input_needs_grad):
    def run(m):
        class Pair(m.nn.Module):
            def forward(self, x, number, y):
                return x * y * number * weight, x + y + weight

        def listed(grads):
            return [None if grad is None else grad.tolist() for grad in grads]

        def hook(module, grad_input, grad_output):
            seen.append((listed(grad_input), listed(grad_output)))
            return (grad_input[0] * 5, None, grad_input[2]) if input_needs_grad else None

        seen, module, weight = [], Pair(), m.ones(2, requires_grad=True)
        module.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2, grads[1]))
        module.register_full_backward_hook(hook)
        x, y = (m.tensor([1.0, k], requires_grad=input_needs_grad) for k in (2.0, 3.0))
        first, second = module(x, 3, y)
        (first.sum() + (second * second).sum()).backward()
        return seen, listed([x.grad, y.grad, weight.grad])

    assert run(flow) == run(torch)


def test_a_bad_state_dict_changes_nothing():
    layer = nn.Linear(2, 2)
    before = layer.weight.tolist()
    good = {"weight": flow.ones(2, 2), "bias": flow.ones(2)}
    for bad, message in [
        ({"weight": good["weight"]}, "Missing key.*bias"),
        (good | {"other": flow.ones(1)}, "Unexpected key.*other"),
        (good | {"bias": flow.ones(3)}, "size mismatch for bias"),
        (good | {"bias": np.ones(2)}, "bias must be a tensor"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad)
    assert layer.weight.tolist() == before
    keys = layer.load_state_dict({"bias": flow.ones(2).double(), "other": 1}, strict=False)
    assert keys == (["weight"], ["other"])
    assert layer.bias.tolist() == [1, 1] and layer.bias.dtype == flow.float32
    layer.load_state_dict({key: value.double() for key, value in good.items()}, assign=True)
    assert layer.bias.dtype == flow.float64 and layer.bias.requires_grad


def test_state_dict_hooks_and_extra_state():
    class Versioned(nn.Linear):
        version = 1

        def get_extra_state(self):
            return self.version

        def set_extra_state(self, state):
            self.version = state

    def rename(old, new):
        return lambda _, values, prefix, *rest: values.update(
            {prefix + new: values.pop(prefix + old)}
        )

    source, target = nn.Sequential(Versioned(1, 1)), nn.Sequential(Versioned(1, 1))
    source[0].register_state_dict_pre_hook(lambda module, *_: setattr(module, "version", 7))
    source[0].register_state_dict_post_hook(rename("weight", "w"))
    target[0].register_load_state_dict_pre_hook(rename("w", "weight"))
    target.register_load_state_dict_post_hook(lambda _, keys: keys.unexpected_keys.remove("junk"))
    saved = source.state_dict() | {"junk": None}
    target.load_state_dict(saved)
    assert list(saved) == ["0.bias", "0._extra_state", "0.w", "junk"]
    assert target[0].version == 7 and target[0].weight.item() == source[0].weight.item()


@pytest.mark.parametrize("kind", ["Sequential", "ModuleList"])
def test_list_operations_match_pytorch(kind):
    def run(m):
        layers = [m.nn.Linear(size, 1) for size in range(1, 7)]
        items = (
            m.nn.Sequential(*layers[:3]) if kind == "Sequential" else m.nn.ModuleList(layers[:3])
        )
        items.append(layers[3])
        items.insert(1, layers[4])
        items[-1] = layers[5]
        del items[0]
        popped = items.pop(1)
        return [
            popped.in_features,
            *(
                [(n, c.in_features) for n, c in part.named_children()]
                for part in (items, items[1:])
            ),
        ]

    assert run(flow) == run(torch)


def test_containers_refuse_bad_items_and_keep_their_own():
    items = nn.ModuleList([nn.Identity()])
    with pytest.raises(TypeError, match="Module or None"):
        items.insert(0, "relu")
    with pytest.raises(IndexError):
        items[1]
    assert len(items) == 1
    named = nn.ParameterDict({"b": flow.ones(1), "a": flow.ones(2)})
    assert named.pop("b").shape == (1,) and "b" not in named and named.get("b") is None
    assert list(nn.ParameterDict(named).state_dict()) == ["a"]


def test_indexing_a_list_does_not_walk_it_and_follows_its_changes(monkeypatch):
    layers = nn.Sequential({name: nn.Identity() for name in "abc"})
    changes = [
        lambda: layers.append(nn.Identity()),
        lambda: delattr(layers, "a"),
        lambda: layers.add_module("a", nn.Identity()),
        lambda: setattr(layers, "b", nn.Parameter()),
        lambda: copy.copy(layers).append(nn.Identity()),
        lambda: layers.insert(1, nn.Identity()),
        lambda: layers.pop(0),
    ]
    for change in changes:
        change()
        expected = list(layers)
        assert layers[-1] is expected[-1]
        with monkeypatch.context() as patch:
            patch.setattr(type(layers._member_names.modules), "__iter__", None, raising=False)
            assert [layers[index] for index in range(len(layers))] == expected


def test_distribute_tries_a_pattern_only_on_names_that_may_match(monkeypatch):
    tried, module = [], sys.modules["distrt._distribute"]
    match = module.fnmatchcase
    monkeypatch.setattr(module, "fnmatchcase", lambda *pair: tried.append(pair) or match(*pair))
    model = nn.ModuleDict({"h": nn.ModuleList(nn.Linear(2, 2) for _ in range(30))})
    forms = ["h.{}.weight", "*.{}.w*", "[h.].{}.weigh?"]
    patterns = {forms[n % 3].format(n): flow.sbp.split(n % 2) for n in range(30)}
    flow.distribute(model, flow.placement.all("cpu"), patterns)
    assert [layer.weight.sbp[0] for layer in model["h"]] == list(patterns.values())
    assert len(tried) == 60


def test_settings_that_pytorch_reads_at_each_call_are_read():
    def run(m):
        layers = m.nn.Sequential(m.nn.ZeroPad2d(1), m.nn.ReLU6())
        layers[0].value, layers[1].min_val, layers[1].max_val = -5.0, -1.0, 2.0
        return layers(m.full((1, 1), 9.0)).tolist()

    assert run(flow) == run(torch)


def test_an_override_of_apply_is_not_ignored_silently():
    model = nn.Sequential(type("Cached", (nn.Module,), {"_apply": lambda self, fn: self})())
    with pytest.warns(UserWarning, match="Cached defines _apply.*register_buffer"):
        model.half()
