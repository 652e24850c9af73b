import pytest


@pytest.fixture
def llama():
    """A shrunk Llama of transformers, with grouped heads and tied embeddings."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(**sizes, **heads, tie_word_embeddings=True, initializer_range=0.2)
    )


@pytest.fixture
def padded():
    """The arguments for five sequences of different lengths."""
    import torch

    ids = torch.randint(3, 50, (5, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(7) < torch.tensor([7, 3, 5, 2, 6])[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
