"""What `from_pretrained` of transformers does besides reading files, taken from its own tables.

Every use of transformers and peft is here, so a new release of those may need changes here. They
are imported only for a model that comes from them.
"""

from __future__ import annotations

import contextlib
import copy
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from distrt._torch import private_api

#: What peft inserts into the name of a weight of the model that it wraps.
_PEFT_PARTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def is_pretrained_model(module: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


# Models on the meta device


def complete(module: torch.nn.Module) -> None:
    """Tie the weights of the models in `module`, and compute the buffers that no file stores."""
    if not is_pretrained_model(module):
        for child in module.children():
            complete(child)
        return
    model: Any = module
    _tie(model)
    unstored = [
        (buffers, name)
        for each in model.modules()
        for buffers in [private_api.members_of(each, "buffers")]
        for name in vars(each)[private_api.NON_PERSISTENT]
        if buffers.get(name) is not None and buffers[name].is_meta
    ]
    if unstored:
        # A buffer that the model's initialisation does not set ends with what it started with.
        results = [_initialised(model, unstored, start) for start in (0, 1)]
        for (buffers, name), first, second in zip(unstored, *results, strict=True):
            if not first.is_meta and torch.equal(first, second):
                buffers[name] = first


def _tie(model: Any) -> None:
    """accelerate's `init_empty_weights` copies each parameter that is set, which unties them."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    for name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if all(each in tensors and tensors[each].is_meta for each in (name, source)):
            path, _, own_name = name.rpartition(".")
            parameters = private_api.members_of(model.get_submodule(path), "parameters")
            parameters[own_name] = tensors[source]


def _initialised(model: Any, unstored: list[tuple[Any, str]], start: int) -> list[torch.Tensor]:
    """What the model's initialisation makes of buffers that hold `start`. It changes nothing."""
    tables = [
        private_api.members_of(each, kind)
        for each in model.modules()
        for kind in ("parameters", "buffers")
    ]
    before = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: _stand_in(t) for name, t in table.items() if t is not None})
        for buffers, name in unstored:
            buffers[name] = torch.full_like(buffers[name], start, device="cpu")
        with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(start)
            _initialise(model, model)
        return [buffers[name] for buffers, name in unstored]
    finally:
        for table, members in zip(tables, before, strict=True):
            table.clear()
            table.update(members)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    result = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    if isinstance(tensor, torch.nn.Parameter):
        result = torch.nn.Parameter(result, requires_grad=False)
    # This tells transformers to leave it alone.
    vars(result)["_is_hf_initialized"] = True
    return result


def _initialise(module: torch.nn.Module, model: Any) -> None:
    model = module if is_pretrained_model(module) else model
    for child in module.children():
        _initialise(child, model)
    # It fails if it reads a weight. Buffers that it has not set by then stay without values.
    with contextlib.suppress(RuntimeError):
        model._init_weights(module)


# Loading


class Conversion(NamedTuple):
    """Makes some of a model's tensors from some stored ones."""

    keys: list[str]
    #: Takes the stored tensors in the order of `keys`, and returns the model's by name.
    run: Callable[[Iterable[torch.Tensor]], dict[str, torch.Tensor]]


def without_wrapper(module: Any) -> Any:
    """The model inside peft's wrapper, or else `module`."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def stored_name(module: Any, name: str) -> str | None:
    """What the tensor `name` is called without peft's adapters, or None if it is part of one."""
    name = _PEFT_PARTS.sub("", name)
    is_adapter = any(each in name.split(".")[-2:] for each in getattr(module, "peft_config", ()))
    return None if is_adapter else name


def initialise_adapters(module: Any) -> None:
    """Give the LoRA adapters that have no values their first ones. `module` is distrt's."""
    for name, config in getattr(module, "peft_config", {}).items():
        # The other methods compute the adapters from the pretrained weights.
        if (method := getattr(config, "init_lora_weights", None)) not in (True, "gaussian"):
            continue
        for layer in module.modules():
            if hasattr(layer, "reset_lora_parameters") and any(
                each.is_meta and name in key.split(".") for key, each in layer.named_parameters()
            ):
                layer.reset_lora_parameters(name, method)


def conversions(model: Any, keys: Iterable[str], names: Mapping[str, object]) -> list[Conversion]:
    """How the stored `keys` become tensors of `model`, which has those in `names`."""
    if not is_pretrained_model(model):
        return [_renaming(key, key) for key in keys]
    from transformers import conversion_mapping, core_model_loading

    # Its annotations are narrower than what it accepts.
    loading: Any = core_model_loading
    transforms: Any = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found = []
    #: The keys that a converter joins, each with its pattern, by the name of its first result.
    groups: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        context = model.base_model_prefix, names
        name, pattern = loading.rename_source_key(key, renamings, converters, *context)
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None or name not in names:
            found.append(_renaming(key, name))
        else:
            groups.setdefault(name, {})[key] = pattern

    def converting(name: str, patterns: dict[str, str]) -> Conversion:
        def run(tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
            converter = copy.deepcopy(by_pattern[next(iter(patterns.values()))])
            for (key, pattern), tensor in zip(patterns.items(), tensors, strict=True):
                converter.add_tensor(name, key, pattern, tensor)
            results = converter.convert(name, model=model, config=model.config)
            return {k: each[0] if isinstance(each, list) else each for k, each in results.items()}

        return Conversion(list(patterns), run)

    return found + [converting(name, patterns) for name, patterns in groups.items()]


def _renaming(key: str, name: str) -> Conversion:
    return Conversion([key], lambda tensors: {name: next(iter(tensors))})


def worth_reporting(model: Any, missing: list[str], unused: list[str]) -> tuple[list[str], ...]:
    """The missing and the unused keys, without those that the model's class expects to be."""
    keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    if is_pretrained_model(model):
        model._adjust_missing_and_unexpected_keys(keys)
    return sorted(keys.missing_keys), sorted(keys.unexpected_keys)
