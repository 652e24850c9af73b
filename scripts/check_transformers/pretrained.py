"""Runs a pretrained model in both libraries, and compares its output and its greedy text."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

import distrt as flow
from scripts.check_transformers.comparison import split
from scripts.check_transformers.results import AGREES, NOT_RUN, RAISES, WRONG, describe

#: The largest error, as a share of the largest logit.
_TOLERANCE = 1e-4
_NEW_TOKENS = 12
_TEXTS = [
    "The capital of France is",
    "translate English to German: The house is wonderful.",
    "Water boils at",
]

#: A model, and the arguments of its `forward`.
_Case = tuple[Any, dict[str, torch.Tensor]]


def _load(auto_class: str, name: str) -> Any:
    return getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)


def _tokens(name: str, padding_side: str = "right") -> dict[str, torch.Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=padding_side)
    return dict(tokenizer(_TEXTS, padding=True, return_tensors="pt"))


def _decoder_start(model: Any) -> dict[str, torch.Tensor]:
    return {"decoder_input_ids": torch.full((len(_TEXTS), 1), model.config.decoder_start_token_id)}


def _images() -> torch.Tensor:
    return torch.randn(len(_TEXTS), 3, 224, 224)


def _causal(name: str) -> _Case:
    return _load("AutoModelForCausalLM", name), _tokens(name, "left")


def _masked(name: str) -> _Case:
    return _load("AutoModelForMaskedLM", name), _tokens(name)


def _seq2seq(name: str) -> _Case:
    model = _load("AutoModelForSeq2SeqLM", name)
    return model, _tokens(name) | _decoder_start(model)


def _image(name: str) -> _Case:
    return _load("AutoModelForImageClassification", name), {"pixel_values": _images()}


def _speech(name: str) -> _Case:
    model = _load("AutoModelForSpeechSeq2Seq", name)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    seconds = torch.arange(3 * 16000) / 16000
    tones = [(2 * torch.pi * pitch * seconds).sin().numpy() for pitch in (220, 440, 880)]
    features = extractor(tones, sampling_rate=16000, return_tensors="pt")
    return model, dict(features) | _decoder_start(model)


def _timm(name: str) -> _Case:
    import timm

    return timm.create_model(f"hf-hub:{name}", pretrained=True), {"x": _images()}


_LOADERS: dict[str, Callable[[str], _Case]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": _causal,
    "google-bert/bert-base-uncased": _masked,
    "google-t5/t5-small": _seq2seq,
    "google/vit-base-patch16-224": _image,
    "openai/whisper-tiny": _speech,
    "timm/resnet18.a1_in1k": _timm,
}
#: The task of each model.
TASKS = dict.fromkeys(_LOADERS, "pretrained")


def compare(name: str) -> tuple[str, str]:
    """The outcome for the hub's model with this name, and what there is to say about it."""
    torch.manual_seed(0)
    try:
        model, batch = _LOADERS[name](name)
        logits, tokens = _run(model.eval(), batch)
    except Exception as error:
        return NOT_RUN, describe(error)
    try:
        model = flow.distribute(flow.from_torch(model), flow.placement.all("cpu"))
        our_logits, our_tokens = _run(model, {key: split(each) for key, each in batch.items()})
        largest = abs(our_logits - logits).max() / abs(logits).max()
    except Exception as error:
        return RAISES, describe(error)
    detail = f"{largest:.0e} in the logits"
    if tokens:
        detail += f", and {'the same' if our_tokens == tokens else 'other'} greedy tokens"
    return AGREES if largest <= _TOLERANCE and our_tokens == tokens else WRONG, detail


@torch.no_grad()
def _run(model: Any, batch: dict[str, Any]) -> tuple[Any, list[list[int]]]:
    output = model(**batch)
    logits = getattr(output, "logits", output).numpy()
    if not hasattr(model, "generate"):
        return logits, []
    prompt = {key: each for key, each in batch.items() if key != "decoder_input_ids"}
    return logits, model.generate(**prompt, max_new_tokens=_NEW_TOKENS, do_sample=False).tolist()
