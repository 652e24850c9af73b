"""Makes a small model of any class of transformers, by the names of its configuration's fields."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

VOCABULARY = 128
#: Weights are allocated only if a trial on the meta device has found at most this many.
_MOST_WEIGHTS = 40_000_000

#: The largest value of the fields whose names match. The first match counts.
_DEPTHS = {
    r"first_k_dense_replace|num_dense_layers|num_mtp_layers|num_nextn_predict_layers": 1,
    r"num_kv_shared_layers": 0,
    r"(n|num)_(hidden_|decoder_|encoder_|decoder_hidden_)?layers?|(en|de)coder_layers": 2,
    r"depths?|(n|num)_blocks": 2,
    r".*vocab(_size.*)?": VOCABULARY,
    r"max_position_embeddings|n_positions|max_seq_len|context_length": 512,
    r"(n|num|moe_num)_(routed_|local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts": 2,
    r"n_group": 2,
    r"topk_group": 1,
    r"(mamba_)?chunk_size": 8,
}
_WIDTHS = {
    r".*(num_key_value_heads|kv_heads|kv_n_heads|num_key_heads)": 2,
    r".*(attention_heads|n_heads?|num_heads|num_value_heads)": 4,
    r"mamba_d_head|mamba_head_dim": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 4,
    r".*head_dim|d_kv|d_head|dim_head|head_size|kv_channels": 8,
    r"mamba_d_ssm": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim).*|d_ff|dff|[nd]_inner|hidden_dim": 48,
    r".*hidden_size.*|d_model|n_embd|dim|emb(ed|edding)?_(dim|size)|.*_embed_dim|d_embed": 32,
    r"lru_width|projection_dim|adapter_out_dim": 32,
    r"num_filters": 2,
    r".*lora_rank|.*d_state|.*state_size": 16,
    r"(mamba_)?n_groups": 1,
    r"sliding_window": 6,
}
#: From the smallest model to the largest. Some classes have sizes that depend on each other.
RULES = (_DEPTHS | _WIDTHS | {"image_size": 64}, _DEPTHS | _WIDTHS, _DEPTHS, {})
#: Fields for the configurations whose defaults do not run, or whose sizes the rules get wrong.
_SETTINGS: dict[str, dict[str, Any]] = {
    "BambaConfig": {"attn_layer_indices": [1]},
    "CohereCompassTextConfig": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "DeepseekV2Config": {"num_experts_per_tok": 2},
    "Dots1Config": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "EfficientNetConfig": {"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320},
    "EsmConfig": {"vocab_size": VOCABULARY, "pad_token_id": 1, "mask_token_id": 2},
    "Gemma3nTextConfig": {"intermediate_size": 48},
    "GPTNeoConfig": {"attention_types": [[["global", "local"], 1]]},
    "HunYuanDenseV1Config": {"head_dim": 8},
    "HunYuanMoEV1Config": {"head_dim": 8},
    "Kolibri1_1Config": {"head_dim": 32, "index_num_heads": 2},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"]},
    "LongcatFlashConfig": {"head_dim": 4},
    "Mamba2Config": {"head_dim": 16},
    "MinistralConfig": {"head_dim": 8},
    "NemotronConfig": {"num_key_value_heads": 2},
    "NeoMMEConfig": {"head_dim": 16},
    "PerceiverConfig": {
        "d_latents": 32,
        "num_latents": 8,
        "num_cross_attention_heads": 1,
        "num_self_attends_per_block": 2,
        "max_position_embeddings": 12,
    },
    "Qwen4ExpTextConfig": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "ReformerConfig": {
        "axial_pos_embds_dim": (16, 16),
        "axial_pos_shape": (3, 4),
        "attn_layers": ("local", "lsh"),
    },
    "XmodConfig": {"default_language": "en_XX"},
    "ZambaConfig": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
}


def shrunk_model(
    model_class: type[PreTrainedModel], rules: dict[str, int], **fields: Any
) -> PreTrainedModel:
    """A seeded model with the default configuration, limited by one of `RULES`, and `fields`."""
    config_class = model_class.config_class
    config = config_class(**_arguments(config_class(), rules) | fields)
    with torch.device("meta"):
        trial = model_class(config)
    weights = sum(each.numel() for each in (*trial.parameters(), *trial.buffers()))
    if weights > _MOST_WEIGHTS:
        raise MemoryError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = model_class(config)
    with torch.no_grad():
        for parameter in model.parameters():
            # A weight that starts as zeros would hide the gradients of all that comes before it.
            if parameter.is_floating_point() and not parameter.any():
                parameter.normal_(std=0.02)
    return model


def _arguments(default: PreTrainedConfig, rules: dict[str, int]) -> dict[str, Any]:
    """The fields to set. The configuration derives those that it leaves at None from these."""
    arguments: dict[str, Any] = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            arguments[name] = type(value)(**_arguments(value, rules))
        elif rules and field.default is not None and (new := _shrunk(name, value, rules)) != value:
            arguments[name] = new
        if re.search("drop(out|_path)|pdrop|layerdrop", name) and isinstance(value, float):
            arguments[name] = 0.0
        if name == "use_cache":
            arguments[name] = False
    heads = [vars(default).get(f"num_{kind}_heads") for kind in ("attention", "key_value")]
    if heads[0] == heads[1] and "num_key_value_heads" in arguments:
        arguments["num_key_value_heads"] = arguments.get("num_attention_heads", heads[0])
    if rules:
        arguments |= _one_layer_of_each_type(default)
    return arguments | _SETTINGS.get(type(default).__name__, {})


def _shrunk(name: str, value: Any, rules: dict[str, int]) -> Any:
    if isinstance(value, list | tuple):
        is_sizes = re.search("depth|token_id|num_experts|moe_|intermediate|image_size", name)
        return type(value)(_shrunk(name, each, rules) for each in value) if is_sizes else value
    if type(value) is not int:
        return value
    if re.search("token_(id|index)|(pad|bos|eos|unk|mask)_index", name):
        # The inputs use the lower half of the vocabulary.
        return value if value < VOCABULARY else VOCABULARY - 1 - value % (VOCABULARY // 2)
    return min([value, *[most for key, most in rules.items() if re.fullmatch(key, name)][:1]])


def _one_layer_of_each_type(default: PreTrainedConfig) -> dict[str, Any]:
    """A hybrid model would otherwise be left with only its first type of layer."""
    fields = {field.name for field in dataclasses.fields(default)}
    types = {
        name: list(dict.fromkeys(vars(default)[name]))
        for name in fields
        if re.fullmatch(r".*layer_types|layers_block_type", name) and vars(default).get(name)
    }
    if not types or "num_hidden_layers" not in fields:
        return {}
    depth = max(2, *map(len, types.values()))
    return {"num_hidden_layers": depth} | {
        name: (each * depth)[-depth:] for name, each in types.items()
    }
