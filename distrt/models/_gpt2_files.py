"""Reads a GPT-2 model from the files that `transformers` saves."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from distrt._backends import Array, backend_for
from distrt._core.tensor import Tensor
from distrt._core.tensor.mutation import overwrite
from distrt._layout.sbp import P
from distrt._layout.world import world
from distrt.checkpoint import _hub
from distrt.checkpoint._safetensors import Entry
from distrt.checkpoint._tensor_files import TensorFiles
from distrt.nn import Module

_OP, _CONFIG = "from_pretrained", "config.json"

#: For each argument of GPT, its key in config.json and the value that an absent key stands for.
_ARGUMENTS = {
    "vocab_size": ("vocab_size", 50257),
    "context_length": ("n_positions", 1024),
    "width": ("n_embd", 768),
    "layers": ("n_layer", 12),
    "heads": ("n_head", 12),
    "mlp_width": ("n_inner", None),
    "eps": ("layer_norm_epsilon", 1e-5),
}
#: The settings that GPT has no argument for, and the values that mean what it computes.
_FIXED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
}
_DROPOUT_KEYS = ("embd_pdrop", "attn_pdrop", "resid_pdrop")

_LAYERS = {"wte": ["token_embedding"], "wpe": ["position_embedding"], "ln_f": ["norm"]}
#: Where one saved layer maps to several of ours, it holds their outputs concatenated.
_BLOCK_LAYERS = {
    "ln_1": ["attention_norm"],
    "attn.c_attn": ["attention.query", "attention.key", "attention.value"],
    "attn.c_proj": ["attention.output"],
    "ln_2": ["mlp_norm"],
    "mlp.c_fc": ["mlp.hidden"],
    "mlp.c_proj": ["mlp.output"],
}


class SavedModel:
    """A saved GPT-2, in a folder or in a repository on the Hugging Face hub."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._name = os.fspath(name)
        if not Path(name).expanduser().is_dir() and not _hub.is_hub_name(name):
            raise FileNotFoundError(
                f"from_pretrained: {self._name} is not a folder. Pass the folder that holds "
                f"{_CONFIG}, or the name of a model on the hub."
            )
        self._config = self._json(_hub.required(_OP, name, _CONFIG))
        if (kind := self._config.get("model_type")) != "gpt2":
            raise self._unlike(f"its model_type is {kind!r}")
        for key, allowed in _FIXED.items():
            if self._config.get(key, allowed[0]) not in allowed:
                raise self._unlike(f"its {key} is {self._config[key]!r}, not {allowed[0]!r}")

    def arguments(self, dropout: float | None) -> dict[str, Any]:
        """The constructor arguments of the GPT that these weights fit."""
        if dropout is None:
            rates = {key: self._config.get(key, 0.1) for key in _DROPOUT_KEYS}
            dropout, *others = set(rates.values())
            if others:
                raise ValueError(
                    f"from_pretrained: {self._name} has the dropout rates {rates}, but GPT has "
                    "only one. Choose it with dropout=."
                )
        sizes = {name: self._config.get(*entry) for name, entry in _ARGUMENTS.items()}
        return sizes | {"dropout": dropout}

    def fill(self, model: Module) -> None:
        """Read the weights into a GPT. Each rank reads only its own shards."""
        if world.is_fake:
            return
        path = _hub.weights(_OP, self._name)
        with contextlib.ExitStack() as stack:
            try:
                files = TensorFiles(_OP, path, stack)
            except RuntimeError as error:
                reason = str(error).removeprefix(f"{_OP}: ")
                raise ValueError(f"{_OP}: {path} is damaged: {reason}") from None
            self._fill_from(files, model)

    def _fill_from(self, files: TensorFiles, model: Module) -> None:
        unfilled = dict(model.named_parameters())
        for key, saved in sorted(files.header.entries.items()):
            layer, _, kind = key.removeprefix("transformer.").rpartition(".")
            # Skip the causal masks, and a second copy of the token embedding.
            if layer.endswith(".attn") or layer == "lm_head":
                continue
            names = [f"{own}.{kind}" for own in _own_layers(layer)]
            if not names or not unfilled.keys() >= set(names):
                raise self._unlike(f"it has a tensor {key} that its {_CONFIG} has no place for")
            # The blocks' matrices are saved as (inputs, outputs).
            order = -1 if layer.startswith("h.") else 1
            rows, *rest = unfilled[names[0]].shape
            if saved.shape[::order] != (rows * len(names), *rest):
                raise self._unlike(f"the shape of its {key} does not fit its {_CONFIG}")
            for number, name in enumerate(names):
                _read_shard(unfilled.pop(name), files, saved, number * rows, order)
        if unfilled:
            raise self._unlike(f"it has no values for {next(iter(unfilled))}")

    @staticmethod
    def _json(path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"from_pretrained: {path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"from_pretrained: {path} does not hold a JSON object.")
        return content

    def _unlike(self, reason: str) -> ValueError:
        return ValueError(f"from_pretrained: {self._name} is not a plain GPT-2 model: {reason}.")


def _read_shard(
    parameter: Tensor, files: TensorFiles, saved: Entry, first_row: int, order: int
) -> None:
    """Fill `parameter` from the rows of `saved` that start at `first_row`."""
    spec = parameter._spec
    backend = backend_for(spec.layout.device)

    def fill(shard: Array) -> None:
        assert spec.box is not None
        values = np.zeros(shard.shape, np.float32)
        if values.size and spec.layout.is_first(P, world.rank):
            rows, *rest = spec.box
            box = (range(first_row + rows.start, first_row + rows.stop), *rest)
            part = files.read_part(saved, box[::order])
            values[...] = part.T if order < 0 else part
        shard[...] = backend.from_host(values)

    overwrite(_OP, parameter, backend.bind(fill))


def _own_layers(saved: str) -> list[str]:
    if not saved.startswith("h."):
        return _LAYERS.get(saved, [])
    number, _, layer = saved.removeprefix("h.").partition(".")
    return [f"blocks.{number}.{own}" for own in _BLOCK_LAYERS.get(layer, [])]
