"""Finding a model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import os
from pathlib import Path

from distrt.checkpoint._tensor_files import read_weight_map

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """Whether `name` neither is nor looks like a local path."""
    return (
        isinstance(name, str) and not name.startswith((".", "/", "~")) and not os.path.exists(name)
    )


def find(op: str, name: str | os.PathLike[str], filename: str) -> Path | None:
    """A file of the model in the folder or the repository `name`, or None if it has none."""
    if is_hub_name(name):
        return download(op, os.fspath(name), filename)
    path = Path(name).expanduser() / filename
    return path if path.is_file() else None


def required(op: str, name: str | os.PathLike[str], filename: str) -> Path:
    if path := find(op, name, filename):
        return path
    raise FileNotFoundError(f"{op}: {name} has no {filename}.")


def weights(op: str, name: str | os.PathLike[str]) -> Path:
    """Fetch all the model's weights, and return the path that `TensorFiles` opens them by."""
    if whole := find(op, name, _WEIGHTS):
        return whole
    if index := find(op, name, _INDEX):
        for path in sorted(set(read_weight_map(op, index).values())):
            required(op, name, path.name)
        return index
    raise FileNotFoundError(
        f"{op}: {name} has no {_WEIGHTS}. Pickled weights are not read: "
        "load them with transformers, and call save_pretrained."
    )


def download(op: str, repository: str, filename: str) -> Path | None:
    """The file in the hub's cache, or None if the repository has no such file."""
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ImportError(
            f"{op}: {repository} is not a folder, and downloading it needs "
            "huggingface_hub. Install that with: pip install 'distrt[hub]'"
        ) from None
    try:
        return Path(hf_hub_download(repository, filename))
    except errors.LocalEntryNotFoundError as error:
        raise ConnectionError(
            f"{op}: the hub cannot be reached, and {filename} of {repository} is not "
            "in its cache. Pass a folder that holds the model."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise FileNotFoundError(
            f"{op}: {repository} is neither a folder nor a model that the hub gives you access to."
        ) from error
