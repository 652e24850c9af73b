"""A sample of what `python -m scripts.check_transformers` checks, and that script's verdicts."""

import pytest

from scripts.check_transformers import results
from tests.layouts import only_on

pytestmark = pytest.mark.mpi

CLASSES = {
    "Qwen3MoeForCausalLM": "a mixture of experts",
    "DeepseekV3ForCausalLM": "latent attention, and experts in groups",
    "Gemma2ForCausalLM": "sliding windows",
    "BloomForCausalLM": "a custom autograd Function",
    "GPT2LMHeadModel": "tied weights",
    "MambaForCausalLM": "a recurrence",
    "BertForMaskedLM": "an encoder",
    "DebertaV2ForMaskedLM": "relative positions",
    "T5ForConditionalGeneration": "an encoder and a decoder",
    "T5Gemma2ForConditionalGeneration": "masks that vmap makes",
    "ViTForImageClassification": "patches",
    "EfficientNetForImageClassification": "convolutions and batch norm",
}


@pytest.fixture
def compare():
    from scripts.check_transformers.comparison import compare

    return compare


@only_on(2)
@pytest.mark.parametrize("name", CLASSES)
def test_it_gives_pytorchs_loss_and_gradients(compare, name):
    outcome, detail = compare(name)
    assert outcome == results.AGREES, detail


@only_on(2)
def test_what_needs_complex_numbers_raises(compare):
    outcome, detail = compare("FNetForMaskedLM")
    assert outcome == results.RAISES and "no complex numbers" in detail


@only_on(2)
def test_a_wrong_gradient_is_noticed(compare, monkeypatch):
    from scripts.check_transformers import comparison

    def convert(value, original=comparison.flow.from_torch):
        converted = original(value)
        if hasattr(value, "transformer"):
            converted.transformer.ln_f.bias.register_hook(lambda grad: grad * 1.01)
        return converted

    monkeypatch.setattr(comparison.flow, "from_torch", convert)
    outcome, detail = compare("GPT2LMHeadModel")
    assert outcome == results.WRONG and "ln_f.bias" in detail
