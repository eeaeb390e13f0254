"""Models with random weights. Their text means nothing, so their logprobs are the evidence."""

import json
import random

import torch
import transformers

WINDOW = 150
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2304, "rope_theta": 1e4}
YARN = f"--hf-overrides={json.dumps({'rope_parameters': _YARN})}"
# Large weights make attention sharp, so that a misplaced key changes the result.
SMALL = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 4096, "initializer_range": 0.1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 9216}
SMALL |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False}
CONFIGS = {
    "dense": SMALL | {"model_type": "qwen3", "head_dim": 128, "num_hidden_layers": 4},
    "latent": SMALL
    | {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
    },
    "window": SMALL
    | {
        "model_type": "gemma3_text",
        "head_dim": 64,
        "num_hidden_layers": 6,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "query_pre_attn_scalar": 64,
    },
    "sinks": SMALL
    | {
        "model_type": "gpt_oss",
        "head_dim": 64,
        "num_hidden_layers": 2,
        "sliding_window": WINDOW,
        "num_local_experts": 1,
        "num_experts_per_tok": 1,
    },
    "mamba": SMALL
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 4,
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 128,
        "position_embedding_type": "rope",
        "attention_multiplier": 0.125,
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
    },
    "gdn": SMALL
    | {
        "model_type": "qwen3_5_text",
        "head_dim": 256,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    # Qwen3-0.6B, but for its vocabulary.
    "qwen3-0.6b": SMALL
    | {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "initializer_range": 0.03,
    },
}
CONFIGS["qwen3-0.6b-in-part"] = CONFIGS["qwen3-0.6b"] | {"num_hidden_layers": 4}
# The same checkpoint in another folder, and one in which a single matrix differs.
CONFIGS |= dict.fromkeys(["dense-copy", "dense-tuned"], CONFIGS["dense"])


def save(name, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**CONFIGS[name]), dtype=torch.bfloat16
    )
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # or a recurrent state would forget everything within a token
            weight.data.fill_(-4)
        if key.endswith("sinks"):  # or they would take next to nothing
            weight.data.fill_(5)
        if name.endswith("-tuned") and key.endswith("layers.0.self_attn.v_proj.weight"):
            weight.data.normal_(std=0.3)
    model.save_pretrained(folder)


def random_prompt(length, seed=0):
    """A longer one with the same seed starts with a shorter one."""
    return random.Random(seed).choices(range(3, SMALL["vocab_size"]), k=length)
