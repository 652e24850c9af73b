"""`load_pretrained`: matches a hub folder with a module, and only then fills each rank's shards."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from distrt._backends import Array, backend_for
from distrt._backends.meta.values import mark_unknown
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor
from distrt._core.tensor.host import HostArray
from distrt._core.tensor.mutation import overwrite
from distrt._layout.boxes import within
from distrt._layout.digest import digest
from distrt._layout.sbp import P
from distrt._layout.world import world
from distrt._torch import transformers_api
from distrt._torch.stored import StoredValue, stored_values
from distrt.checkpoint import _hub
from distrt.checkpoint._collective import collective_step
from distrt.checkpoint._files import PathLike, path_argument
from distrt.checkpoint._tensor_files import TensorFiles
from distrt.nn._parameter import Parameter
from distrt.nn._state_dict import IncompatibleKeys

if TYPE_CHECKING:
    from distrt._torch.modules import TorchModule

_OP = "load_pretrained"
#: How many keys or problems a message lists.
_MOST_LISTED = 8


def load_pretrained(module: TorchModule, name: PathLike, strict: bool) -> IncompatibleKeys:
    refuse_while_recording(_OP)
    model = transformers_api.without_wrapper(module)
    targets = _targets(module, model)
    keys = IncompatibleKeys([], [])
    if world.is_fake:
        # A plan needs no values, so nothing is downloaded.
        for tensors in targets.values():
            for tensor in tensors:
                overwrite(_OP, tensor, mark_unknown)
    else:
        with contextlib.ExitStack() as stack:
            with collective_step(_OP, "matching the files") as step:
                path_argument(_OP, name)
                files = TensorFiles(_OP, _hub.weights(_OP, name), stack)
                sources, keys = _match(model, targets, files, os.fspath(name), strict)
                step.report = digest(repr(files.header.entries))
            if len(set(step.reports)) > 1:
                raise RuntimeError(f"{_OP}: the ranks find different files. Give all one model.")
            with collective_step(_OP, "reading the values"):
                for tensor, value in sources.items():
                    overwrite(_OP, tensor, functools.partial(_fill, tensor, value))
    transformers_api.initialise_adapters(module)
    if strict and keys.unexpected_keys:
        unused = _listed(keys.unexpected_keys)
        warnings.warn(f"{_OP}: the model has no place for {unused} of {name}.", stacklevel=3)
    return keys


def _targets(module: TorchModule, model: TorchModule) -> dict[str, list[Tensor]]:
    """The tensors to fill, by their names in a model without adapters, which may copy a layer."""
    members = {*model.parameters(), *model.buffers()}
    targets: dict[str, list[Tensor]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        name = transformers_api.stored_name(module, key)
        if name is not None and isinstance(tensor, Tensor) and tensor in members:
            targets.setdefault(name, []).append(tensor)
    return targets


def _match(
    model: TorchModule,
    targets: dict[str, list[Tensor]],
    files: TensorFiles,
    where: str,
    strict: bool,
) -> tuple[dict[Tensor, StoredValue], IncompatibleKeys]:
    """The stored value of each tensor. Raises if the files do not fit."""
    sources: dict[Tensor, StoredValue] = {}
    unused, problems = [], []
    original = model._torch_module
    for conversion in transformers_api.conversions(original, files.header.entries, targets):
        try:
            values = stored_values(files, conversion)
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            problems.append(f"{_listed(conversion.keys)} cannot be converted: {error}")
            continue
        for value in values:
            if value.name not in targets:
                unused.append(value.name)
            for tensor in targets.get(value.name, ()):
                if problem := _misfit(value, tensor, sources.get(tensor)):
                    problems.append(problem)
                sources[tensor] = value
    absent = [name for name, tensors in targets.items() if tensors[0] not in sources]
    keys = IncompatibleKeys(*transformers_api.worth_reporting(original, absent, unused))
    if strict and keys.missing_keys:
        missing = _listed(keys.missing_keys)
        problems.insert(0, f"It has no {missing}. To initialise those yourself, pass strict=False.")
    if problems:
        heading = f"{_OP}: {where} does not fit this {type(model).__name__}:"
        raise RuntimeError("\n  ".join([heading, *problems[:_MOST_LISTED]]))
    return sources, keys


def _misfit(value: StoredValue, tensor: Tensor, earlier: StoredValue | None) -> str | None:
    """Why `tensor` cannot take `value`. It also gets `earlier`, under a name that is tied."""
    if value.shape != tensor._spec.shape:
        return f"It has {value.name} with the shape {value.shape}, not {tensor._spec.shape}."
    is_float = tensor.dtype.is_floating_point
    if isinstance(tensor, Parameter) and value.dtype.is_floating_point != is_float:
        return f"It has {value.name} as {value.dtype}, and quantized weights are not supported."
    if earlier is None or earlier.shape != value.shape or tensor._spec.box is None:
        return None
    if np.array_equal(_read(earlier, tensor), _read(value, tensor), equal_nan=is_float):
        return None
    return f"It has different values for {earlier.name} and {value.name}, which the model ties."


def _read(value: StoredValue, tensor: Tensor) -> HostArray:
    """This rank's part of `value`, in the dtype of `tensor`."""
    spec = tensor._spec
    assert spec.box is not None and spec.local_shape is not None
    result = np.empty(spec.local_shape, spec.dtype._numpy)
    for box, part in value.parts(spec.box):
        result[within(box, spec.box)] = part
    return result


def _fill(tensor: Tensor, value: StoredValue, shard: Array) -> None:
    spec = tensor._spec
    assert spec.box is not None
    backend = backend_for(spec.layout.device)
    if not spec.layout.is_first(P, world.rank):
        backend.bind(shard.fill)(0)
        return
    for box, part in value.parts(spec.box):
        # Only the host casts while it copies.
        values = part if backend.on_host else backend.from_host(part.astype(shard.dtype, order="C"))
        backend.bind(backend.assign)(shard[within(box, spec.box)], values)


def _listed(keys: Sequence[str]) -> str:
    more = len(keys) - _MOST_LISTED
    return ", ".join(map(repr, keys[:_MOST_LISTED])) + (f" and {more} more" if more > 0 else "")
