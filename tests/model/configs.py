"""Small configs of each architecture, not saved by transformers, so that they can use old keys.

Epsilons and multipliers are far from their defaults, so that a wrong one shows.
"""

VOCABULARY = 97

COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
ATTENTION = COMMON | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 44,
    "max_position_embeddings": 512,
}
HYBRID = {"layer_types": ["full_attention", "linear_attention"]}
TIED = {"tie_word_embeddings": True}
# The original length is short, so that some frequencies are kept, some slowed and some blended.
SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}

MAMBA = COMMON | {"model_type": "mamba", "layer_norm_epsilon": 0.01}
FALCON_MAMBA = MAMBA | {"model_type": "falcon_mamba", "mixer_rms_eps": 0.05}
FALCON_MAMBA |= {"expand": 16, "intermediate_size": 100, "state_size": 5, "time_step_rank": 9}
MAMBA2 = COMMON | {
    "model_type": "mamba2",
    "num_heads": 8,
    "head_dim": 16,
    "state_size": 16,
    "n_groups": 1,
    "chunk_size": 32,
    "layer_norm_epsilon": 0.01,
}
LLAMA = ATTENTION | {"model_type": "llama", "rms_norm_eps": 0.01}
QWEN3 = ATTENTION | {"model_type": "qwen3", "rms_norm_eps": 0.01}
DELTA_NET = ATTENTION | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "rms_norm_eps": 0.01,
}
QWEN35 = DELTA_NET | {"model_type": "qwen3_5_text"}
VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
OLMO = DELTA_NET | {"model_type": "olmo_hybrid"}
MAMBA_KEYS = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32, "rms_norm_eps": 0.01}
GRANITE = {
    **ATTENTION,
    **MAMBA_KEYS,
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "shared_intermediate_size": 40,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 2,
    "residual_multiplier": 0.8,
    "logits_scaling": 3,
}
NEMOTRON = ATTENTION | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "mamba_num_heads": 4,
    "mamba_head_dim": 20,
    "ssm_state_size": 12,
    "n_groups": 2,
    "chunk_size": 32,
    "layer_norm_epsilon": 0.01,
}
FALCON = {
    **ATTENTION,
    **MAMBA_KEYS,
    "model_type": "falcon_h1",
    "embedding_multiplier": 1.6,
    "lm_head_multiplier": 0.4,
    "key_multiplier": 0.7,
    "attention_in_multiplier": 1.3,
    "attention_out_multiplier": 0.9,
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.6,
    "ssm_multipliers": [0.9, 1.4, 0.7, 1.2, 0.5],
    "mlp_multipliers": [0.8, 0.55],
}
LFM2 = ATTENTION | {"model_type": "lfm2", "num_hidden_layers": 3, "norm_eps": 0.01}

LANGUAGE_MODELS = {
    "mamba2": MAMBA2,
    # Codestral's config has this key, and transformers rightly ignores it.
    "mamba2-grouped": MAMBA2 | TIED | {"n_groups": 4, "norm_before_gate": True},
    "mamba2-odd": MAMBA2
    | {"hidden_size": 21, "num_heads": 6, "head_dim": 7, "state_size": 5, "n_groups": 2}
    | {"conv_kernel": 3, "use_bias": True, "use_conv_bias": False, "time_step_limit": [0.05, 0.6]},
    "mamba": MAMBA | {"time_step_rank": "auto"},
    "mamba-untied": MAMBA
    | {"tie_word_embeddings": False, "expand": 3, "conv_kernel": 3}
    | {"use_bias": True, "use_conv_bias": False},
    "falcon-mamba": FALCON_MAMBA,
    "llama": LLAMA | {"num_key_value_heads": None, "attention_bias": True, "mlp_bias": True},
    "llama-3-old": LLAMA
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "rope_theta": 500.0}
    | {
        "rope_scaling": SCALED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "qwen3-yarn-old": QWEN3
    | TIED
    | {"rope_theta": 1000000, "rope_scaling": SCALED | {"type": "yarn"}}
    | {"use_sliding_window": False, "sliding_window": 9, "max_window_layers": 0},
    "qwen3-window-old": QWEN3
    | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 48, "rope_scaling": None}
    | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    "qwen3-window": QWEN3
    | {"head_dim": 64, "use_sliding_window": True, "sliding_window": 9}
    | {"layer_types": ["sliding_attention", "full_attention"]}
    | {
        "rope_parameters": SCALED
        | {"rope_type": "yarn", "rope_theta": 300, "beta_fast": 8, "attention_factor": 1.3}
    },
    "qwen3.5-text": QWEN35
    | HYBRID
    | {"head_dim": 64, "attention_bias": True}
    | {
        "rope_parameters": SCALED
        | {"rope_type": "yarn", "rope_theta": 1000, "partial_rotary_factor": 0.5}
    },
    "qwen3.5-text-old": QWEN35 | {"num_hidden_layers": 4, "rope_theta": 1e7},
    "qwen3.5-multimodal": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "vision_config": VISION,
        "text_config": QWEN35
        | {"full_attention_interval": 2, "num_attention_heads": 4, "output_gate_type": "swish"}
        | {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000000,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            }
        },
    },
    "granite-old": GRANITE
    | TIED
    | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "rope_theta": 1e4},
    "granite-grouped": GRANITE
    | HYBRID
    | {"mamba_n_groups": 2, "mamba_proj_bias": True, "attention_bias": True}
    | {"position_embedding_type": "rope", "rope_parameters": {"rope_theta": 100}},
    "nemotron-h-old": NEMOTRON
    | {"hybrid_override_pattern": "M*-M", "attention_head_dim": 128, "rope_theta": 1e4}
    | {"mamba_dt_limit": [0.05, 0.6], "mamba_d_conv": 3},
    "nemotron-h": NEMOTRON
    | {"layers_block_type": ["mlp", "linear_attention", "full_attention", "mlp"]}
    | {"num_attention_heads": 5, "head_dim": 32, "mlp_bias": True, "use_bias": True},
    "falcon-h1-old": FALCON | {"mamba_d_ssm": 96, "head_dim": 64, "rope_theta": 100000000000},
    "falcon-h1-norm-first": FALCON
    | {"mamba_d_ssm": None, "mamba_rms_norm": True, "mamba_n_groups": 2}
    | {"mamba_proj_bias": True, "attention_bias": True, "mlp_bias": True},
    "falcon-h1-gate-first": FALCON
    | {"mamba_d_ssm": 80, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
    | {"projectors_bias": True, "rope_parameters": {"rope_theta": 100}},
    "lfm2-old": LFM2 | {"full_attn_idxs": [1], "block_ff_dim": 100, "block_multiple_of": 16},
    "lfm2": LFM2
    | {"layer_types": ["conv", "conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    | {"conv_bias": True, "conv_L_cache": 4, "tie_embedding": False},
    "olmo-hybrid": OLMO | {"num_hidden_layers": 3},
    "olmo-hybrid-nope": OLMO
    | HYBRID
    | {"num_key_value_heads": 2, "rope_parameters": {"rope_theta": None}}
    | {
        "linear_allow_neg_eigval": False,
        "linear_key_head_dim": None,
        "linear_value_head_dim": None,
    },
}

EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
QWEN_EXPERTS = DELTA_NET | HYBRID | EXPERTS
QWEN_EXPERTS |= {"num_experts": 7, "shared_expert_intermediate_size": 20}
NEMOTRON_EXPERTS = NEMOTRON | EXPERTS | {"n_routed_experts": 12, "routed_scaling_factor": 2.5}
LFM2_EXPERTS = LFM2 | EXPERTS | {"model_type": "lfm2_moe", "num_experts": 5}
LFM2_EXPERTS |= {"layer_types": ["conv", "full_attention", "conv"]}
KIMI = COMMON | {
    "model_type": "kimi_linear",
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "intermediate_size": 48,
    "moe_intermediate_size": 20,
    "rms_norm_eps": 0.01,
}

# A shared expert takes one path if it is as wide as the others, and another if it is not.
MIXTURES = {
    "qwen3.5-moe-text": QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe",
        "vision_config": VISION,
        "text_config": QWEN_EXPERTS | {"shared_expert_intermediate_size": 12},
    },
    "qwen3-next": QWEN_EXPERTS
    | {"model_type": "qwen3_next", "norm_topk_prob": False, "mlp_only_layers": [0]},
    "granite-experts": LANGUAGE_MODELS["granite-grouped"] | {"num_local_experts": 5},
    "nemotron-h-experts": NEMOTRON_EXPERTS
    | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 20}
    | {"n_group": 4, "topk_group": 2},
    "nemotron-h-latent": NEMOTRON_EXPERTS
    | {"layers_block_type": ["moe", "linear_attention", "full_attention", "moe"]}
    | {"moe_latent_size": 28, "moe_shared_expert_intermediate_size": 36, "mlp_bias": True},
    "lfm2-moe": LFM2_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm2-moe-plain": LFM2_EXPERTS | {"use_expert_bias": False, "norm_topk_prob": False},
    "kimi-linear": KIMI
    | {"num_experts": 6, "num_experts_per_token": 2, "model_max_length": 512}
    | {
        "linear_attn_config": {
            "num_heads": 3,
            "head_dim": 16,
            "short_conv_kernel_size": 3,
            "full_attn_layers": [1],
            "kda_layers": [2],
        }
    },
    "kimi-linear-low-rank": KIMI
    | HYBRID
    | {"linear_num_heads": 3, "linear_head_dim": 10, "mlp_layer_types": ["sparse", "dense"]}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 2}
    | {"q_lora_rank": 18, "kv_lora_rank": 40, "attention_bias": True}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24},
}
LANGUAGE_MODELS |= MIXTURES

# A config, and the path of layer 1's mixer.
LAYERS = {
    name: (LANGUAGE_MODELS[name], path)
    for name, path in {
        "falcon-mamba": "backbone.layers.1.mixer",
        "mamba2-odd": "backbone.layers.1.mixer",
        "nemotron-h": "model.layers.1.mixer",
        "falcon-h1-norm-first": "model.layers.1.mamba",
        "qwen3.5-text": "model.layers.1.linear_attn",
        "olmo-hybrid": "model.layers.1.linear_attn",
        "granite-experts": "model.layers.1.mamba",
        "qwen3-next": "model.layers.1.linear_attn",
        "qwen3.5-moe-text": "model.layers.1.linear_attn",
        "qwen3.5-moe": "model.language_model.layers.1.linear_attn",
        "kimi-linear": "model.layers.1.self_attn",
    }.items()
}
LAYERS["kimi-linear-in-memory"] = MIXTURES["kimi-linear-low-rank"], "model.layers.1.self_attn"
