"""Tiny random models, and what transformers computes for them in a plain loop over rows."""

import copy

import torch
from safetensors.torch import load_file, save_file

VOCAB = 61  # odd, so that tensor parallelism has to pad it
EOS = 2
WORDS = ["<unk>", "<s>", "</s>", *(f"w{i}" for i in range(3, VOCAB))]
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
BIASED_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "head_dim": 8,
    "v_head_dim": 16,
}
DEEPSEEK = {
    "q_lora_rank": 24,
    "n_group": 2,
    "topk_group": 1,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
}
MOONLIGHT = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2, "rms_norm_eps": 1e-5}
# With few heads, many tokens would tie at a score of zero.
SPARSE = BIASED_EXPERTS | LATENT | {"index_topk": 6, "index_n_heads": 32, "index_head_dim": 128}
# Every layout of the tests begins its stages at layers with an indexer.
GLM5 = {"q_lora_rank": 24, "v_head_dim": 24, "num_hidden_layers": 8, "index_topk_pattern": "FFFSFSFF"}
# Megatron by itself would rank these groups by their best expert alone.
GLM = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "attention_bias": True, "use_qk_norm": True}
# Values as large as keys, and groups of experts that limit nothing.
GLM_FLASH = {"q_lora_rank": 24, "v_head_dim": 24, "n_group": 1, "topk_group": 1}
MINIMAX = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32, "rotary_dim": 8}
GPT_OSS = {
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 32,
    "sliding_window": 5,
    "swiglu_limit": 1.0,  # so that it clamps
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 8.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "full_attention_interval": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
QWEN3_5 = DELTA_NET | {
    "rope_parameters": DELTA_NET["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
}
GATED_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 24}
GEMMA3 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
    },
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "num_key_value_heads": 4,
    "global_head_dim": 32,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "pad_token_id": 0,
    "final_logit_softcapping": 2.0,  # so that it bends the logits
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.25},
    },
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
# The families whose text model is a part of one that also sees.
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
_QWEN_TOWER |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_GEMMA_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_GEMMA_TOWER |= {"image_size": 32, "patch_size": 2, "vision_use_head": False}
TOWERS = {"qwen3_5": _QWEN_TOWER, "qwen3_5_moe": _QWEN_TOWER, "gemma3": _GEMMA_TOWER}
_SMALL_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TOWERS["kimi_k25"] = _SMALL_TOWER | {f"vt_{name}": size for name, size in _SMALL_TOWER.items()}
TOWERS["gemma4"] = _SMALL_TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
TOWER_MODULES = {"visual", "vision_tower", "multi_modal_projector", "mm_projector", "embed_vision"}
KINDS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe_unnormalised": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}),
    "qwen3_yarn": ("qwen3", {"rope_parameters": YARN}),
    "deepseek_v3": ("deepseek_v3", BIASED_EXPERTS | LATENT | DEEPSEEK),
    "deepseek_v32": ("deepseek_v32", SPARSE | DEEPSEEK),
    "glm_moe_dsa": ("glm_moe_dsa", SPARSE | GLM5),
    "moonlight": ("deepseek_v3", BIASED_EXPERTS | LATENT | MOONLIGHT),
    "glm4_moe": ("glm4_moe", BIASED_EXPERTS | GLM),
    "glm4_moe_lite": ("glm4_moe_lite", BIASED_EXPERTS | LATENT | GLM_FLASH),
    "minimax_m2": ("minimax_m2", MINIMAX),
    "kimi_k25": ("kimi_k25", BIASED_EXPERTS | LATENT | DEEPSEEK | {"n_group": 1}),
    "gemma3": ("gemma3", GEMMA3 | {"tie_word_embeddings": True}),
    "gemma3_text": ("gemma3_text", GEMMA3),
    "gemma4": ("gemma4", GEMMA4),
    "gemma4_moe": ("gemma4", GEMMA4 | GEMMA4_EXPERTS),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "qwen3_5": ("qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5 | GATED_EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA_NET | GATED_EXPERTS),
}
_LANGUAGE_MODEL = {"model.language_model.": "language_model.model."}
# Parts of the names in transformers' memory, and what the published files have in their place.
PUBLISHED_NAMES = {
    "gemma3": _LANGUAGE_MODEL,
    "kimi_k25": _LANGUAGE_MODEL | {"lm_head.": "language_model.lm_head."},
    "minimax_m2": {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
}


def stated_config(kind, **changes):
    """The fields of its config.json."""
    family, fields = KINDS[kind]
    fields = SHAPE | fields | changes
    if family in TOWERS:
        tied = fields.get("tie_word_embeddings", False)
        fields = {"text_config": fields, "vision_config": TOWERS[family], "tie_word_embeddings": tied}
    return copy.deepcopy({"model_type": family} | fields)


def frozen_tensors(model):
    """The buffers that are stored with the weights."""
    stored = ("correction_bias", "layer_scalar")
    return {name: tensor for name, tensor in model.named_buffers() if name.endswith(stored)}


def save_model(folder, kind, seed=0, **changes):
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**stated_config(kind, **changes))
    model = auto_class(config).from_config(config)
    randomise(model)
    model.save_pretrained(folder)
    if kind == "kimi_k25":  # transformers saves its layers under another name than the published files have
        tensors = load_file(folder / "model.safetensors")
        tensors = {name.replace("model.blocks.", "model.layers."): tensor for name, tensor in tensors.items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    save_tokenizer(folder)
    return folder


def randomise(model):
    adds_one = model.config.model_type.startswith(("gemma3", "qwen3_5", "qwen3_next"))
    gain = 0.0 if adds_one else 1.0
    for name, parameter in model.named_parameters():  # norms and biases too, or a mix-up would not show
        torch.nn.init.normal_(parameter, mean=gain if "norm" in name else 0.0, std=0.15)
        if name.endswith(("linear_attn.norm.weight", "router.scale", "per_expert_scale")):
            parameter.data += 1
        if name.endswith("A_log"):  # from heads that forget at once to ones that remember a whole row
            parameter.data += torch.linspace(1, -4, len(parameter))
        if model.config.model_type == "gemma4" and name.endswith("k_norm.weight"):
            parameter.data /= 4  # nothing else scales its attention's scores
    for name, tensor in frozen_tensors(model).items():
        tensor.normal_(mean=1.0 if name.endswith("layer_scalar") else 0.0, std=0.15)


def save_tokenizer(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = "<s> {% for message in messages %}{{ message.content }} </s> {% endfor %}w3"
    tokenizer.save_pretrained(folder)


def auto_class(config):
    import transformers

    sees = config.model_type in TOWERS
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def load_model(folder):
    """Without its vision tower, once that has loaded too."""
    import transformers

    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, **options
    )
    assert not any(report.values()), report
    for tower in TOWER_MODULES & dict(model.model.named_children()).keys():
        delattr(model.model, tower)
    return model


def stored_tensors(model):
    """The weights under the names that they have in files; in memory, transformers stacks experts."""
    tensors = {}
    for name, tensor in [*model.named_parameters(), *frozen_tensors(model).items()]:
        tensor, stem = tensor.detach().clone(), name.rpartition(".")[0]
        if model.config.model_type in (
            "gpt_oss",
            "gemma4",
            "qwen3_5_moe",
        ):  # whose published files stack them too
            tensors[name] = tensor
        elif name.endswith("experts.gate_up_proj"):
            for expert, (gate, up) in enumerate(both.chunk(2) for both in tensor):
                tensors |= {f"{stem}.{expert}.gate_proj.weight": gate, f"{stem}.{expert}.up_proj.weight": up}
        elif name.endswith("experts.down_proj"):
            tensors |= {f"{stem}.{expert}.down_proj.weight": down for expert, down in enumerate(tensor)}
        else:
            tensors[name] = tensor
    for old, new in PUBLISHED_NAMES.get(model.config.model_type, {}).items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def distributions(model, prompt, response, temperature=1.0):
    """The log-probs of all tokens before each token of the response."""
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def logprobs(model, prompt, response, temperature=1.0):
    return distributions(model, prompt, response, temperature)[range(len(response)), response]


def rows(batch):
    return list(
        zip(batch.prompt_ids.tolist(), batch.response_ids.tolist(), batch.response_mask.rows(), strict=True)
    )


def policy_loss(model, batch, temperature=1.0, entropy_coef=0.0):
    """The on-policy token-mean loss, with nothing packed, shared or skipped."""
    total, tokens = 0.0, 0.0
    for row, (prompt, response, mask) in enumerate(rows(batch)):
        if response:
            everything = distributions(model, prompt, response, temperature)[mask]
            chosen = everything.gather(1, torch.tensor(response)[mask, None])[:, 0]
            entropy = -(everything.exp() * everything).sum(-1)
            losses = -batch.advantage[row] * (chosen - chosen.detach()).exp() - entropy_coef * entropy
            total = total + batch.sample_mask[row] * losses.sum()
            tokens += batch.sample_mask[row] * mask.sum()
    return total / tokens


def random_rows(seed=0):
    """Rollout-file rows of every awkward kind. Rows of one group are not adjacent."""
    generator = torch.Generator().manual_seed(seed)

    def ids(count):
        return torch.randint(3, VOCAB, (count,), generator=generator).tolist()

    prompts = [ids(7), ids(1), ids(22), ids(5)]
    samples = [
        {"group": 0, "response_ids": ids(5), "reward": 1.0},
        {"group": 1, "response_ids": ids(9), "reward": 0.0},
        {"group": 0, "response_ids": [EOS], "reward": 0.0},
        {"group": 2, "response_ids": ids(31), "reward": 0.5, "loss_multiplier": 0.5},
        {"group": 0, "response_ids": ids(12), "reward": 1.0, "truncated": True},
        {"group": 1, "response_ids": ids(6), "reward": 1.0, "response_mask": [1, 1, 0, 0, 1, 1]},
        {"group": 2, "response_ids": ids(3), "reward": 2.0},
        {"group": 0, "response_ids": ids(8), "reward": 0.25},
        {"group": 1, "response_ids": ids(4), "reward": 5.0, "mask_sample": True},
        {"group": 2, "response_ids": ids(2), "reward": None},
        {"group": 3, "response_ids": ids(4), "reward": 1.0},  # no advantage, yet in the denominator
        {"group": 3, "response_ids": ids(7), "reward": 1.0},
        {"group": 2, "response_ids": [], "reward": None, "loss_multiplier": 0},
    ]
    return [sample | {"prompt_ids": prompts[sample["group"]]} for sample in samples]
