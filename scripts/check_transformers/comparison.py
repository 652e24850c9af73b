"""Runs one shrunk class in both libraries, and compares the loss and all gradients."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

import distrt as flow
from scripts.check_transformers import shrinking
from scripts.check_transformers.results import AGREES, NOT_RUN, RAISES, WRONG, describe

#: The largest error, as a share of the largest element of the same tensor.
_TOLERANCE = 1e-3
#: A gradient that should be zero is all rounding, so it is measured against this share of the
#: model's largest gradient.
_SMALLEST_SCALE = 1e-3
_LENGTHS = (12, 7, 10)

_MAPPINGS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
#: The task of each class.
TASKS = {
    name: task
    for task, mapping in _MAPPINGS.items()
    for names in mapping.values()
    for name in ([names] if isinstance(names, str) else names)
}


class _Reference(NamedTuple):
    model: Any
    batch: dict[str, torch.Tensor]
    #: The loss, and each parameter's gradient.
    values: dict[str, Any]


def compare(name: str) -> tuple[str, str]:
    """The outcome for the class with this name, and what there is to say about it."""
    failures = []
    for rules in shrinking.RULES:
        try:
            reference = _reference(name, rules, torch.float32)
            break
        except Exception as error:
            failures.append(describe(error))
    else:
        return NOT_RUN, failures[0]
    outcome, detail = _compare_with(reference)
    if outcome == WRONG:
        # Rounding can move a value across the kink of a ReLU, and batch norm of a few values
        # magnifies it. Neither happens in float64, but a fault would show there too.
        with contextlib.suppress(RuntimeError):
            precise = _reference(name, rules, torch.float64)
            own, _ = max(_errors(reference.values, precise.values))
            second, closer = _compare_with(precise)
            detail = f"in float64: {closer}; in float32: {detail}, and PyTorch's own {own:.0e}"
            return AGREES if second == AGREES else WRONG, detail
    return outcome, detail


def _compare_with(reference: _Reference) -> tuple[str, str]:
    try:
        model = flow.distribute(flow.from_torch(reference.model), flow.placement.all("cpu"))
        values = _step(model, {key: split(each) for key, each in reference.batch.items()})
        found = {key: torch.tensor(each.numpy()) for key, each in values.items()}
    except Exception as error:
        return RAISES, describe(error)
    largest, where = max(_errors(found, reference.values))
    return AGREES if largest <= _TOLERANCE else WRONG, f"{largest:.0e} in {where}"


def split(tensor: torch.Tensor) -> flow.Tensor:
    return flow.distribute(flow.from_torch(tensor), flow.placement.all("cpu"), flow.sbp.split(0))


def _reference(name: str, rules: dict[str, int], dtype: torch.dtype) -> _Reference:
    """PyTorch's step. A model that draws random numbers in training runs in eval mode."""
    task, model_class = TASKS[name], getattr(transformers, name)
    # An encoder such as BERT has to be told that it is a causal model.
    is_told = task == "causal" and hasattr(model_class.config_class, "is_decoder")
    model = shrinking.shrunk_model(model_class, rules, **{"is_decoder": True} if is_told else {})
    model.to(dtype).train()
    batch = _images(model) if task == "image" else _text(model, task)
    before = torch.get_rng_state()
    values = _step(copy.deepcopy(model), copy.deepcopy(batch))
    if not torch.equal(before, torch.get_rng_state()):
        # Reformer only reseeds, and refuses backward in eval mode.
        with contextlib.suppress(AssertionError):
            values = _step(copy.deepcopy(model).eval(), copy.deepcopy(batch))
            model.eval()
    if not all(each.isfinite().all() for each in values.values()):
        raise ArithmeticError("the loss or a gradient is not finite")
    return _Reference(model, batch, values)


def _text(model: Any, task: str) -> dict[str, torch.Tensor]:
    size = min(getattr(model.config.get_text_config(), "vocab_size", 64), shrinking.VOCABULARY // 2)
    ids = torch.randint(5, size, (len(_LENGTHS), max(_LENGTHS)))
    mask = torch.arange(max(_LENGTHS)) < torch.tensor(_LENGTHS)[:, None]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    if task == "seq2seq" and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        batch["decoder_input_ids"] = ids.roll(1, 1)
    return batch


def _images(model: Any) -> dict[str, torch.Tensor]:
    labels = torch.arange(len(_LENGTHS)) % 2
    if model.main_input_name == "input_ids":
        return _text(model, "image") | {"labels": labels}
    config = getattr(model.config, "vision_config", model.config)
    size = getattr(config, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else size
    pixels = torch.randn(len(_LENGTHS), getattr(config, "num_channels", 3), *size).to(model.dtype)
    return {"pixel_values": pixels, "labels": labels}


def _step(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    output = model(**batch)
    loss = getattr(output, "loss", None)
    if loss is None:
        loss = output[0].square().mean()
    loss.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"the loss": loss.detach(), **grads}


def _errors(found: dict[str, Any], expected: dict[str, Any]) -> Iterator[tuple[float, str]]:
    scales = {name: each.abs().max().item() for name, each in expected.items() if each.numel()}
    smallest = _SMALLEST_SCALE * max(scales[name] for name in scales if name != "the loss")
    for name in found.keys() | expected.keys():
        if name not in found or name not in expected or found[name].shape != expected[name].shape:
            yield torch.inf, name
        elif name in scales:
            error = (found[name] - expected[name]).abs().nan_to_num(torch.inf).max().item()
            yield error / max(scales[name], smallest, 1e-30), name
