"""Tiny random models that take images, with their processors, and what transformers computes for them."""

import copy
import json

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.support import tiny_models
from tests.support.tiny_models import EXPERTS, GATED_EXPERTS, QWEN3_5, SHAPE, VOCAB

IMAGE_TOKEN = VOCAB  # the id of the placeholder, in every kind
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
QWEN_MARK, SMOL_MARK = "<|vision_start|><|image_pad|><|vision_end|>", "<image>"
TEMPLATE = (
    "<s> {% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %} MARK {% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %} </s> {% endfor %}w3"
)

_QWEN_TOWER = tiny_models.TOWERS["qwen3_5"] | {"deepstack_visual_indexes": []}
_DEEPSTACK_TOWER = _QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]}
_SMOL_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SMOL_TOWER |= {"image_size": 8, "patch_size": 2}
_MROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_QWEN3_VL = {"rope_parameters": _MROPE}
# The model type, the language model's fields and the tower's.
KINDS = {
    "smolvlm": ("idefics3", {"model_type": "llama"}, _SMOL_TOWER),
    "qwen3_5": ("qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}, _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5 | GATED_EXPERTS, _QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl", _QWEN3_VL | {"tie_word_embeddings": True}, _DEEPSTACK_TOWER),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN3_VL | EXPERTS | {"moe_intermediate_size": 24}, _DEEPSTACK_TOWER),
}


def stated_config(kind, **changes):
    """The fields of its config.json. `changes` are to the language model."""
    family, text, tower = KINDS[kind]
    tokens = SMOL_TOKENS if kind == "smolvlm" else QWEN_TOKENS
    text = SHAPE | {"vocab_size": VOCAB + len(tokens), "tie_word_embeddings": False} | text | changes
    fields = {"model_type": family, "text_config": text, "vision_config": tower}
    fields |= {"tie_word_embeddings": text["tie_word_embeddings"], "image_token_id": IMAGE_TOKEN}
    if kind == "smolvlm":
        fields |= {"scale_factor": 2, "pad_token_id": 0}
    else:
        names = ("video_token_id", "vision_start_token_id", "vision_end_token_id")
        fields |= {name: VOCAB + number for number, name in enumerate(names, 1)}
    return copy.deepcopy(fields)


def save_model(folder, kind, seed=0, **changes):
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**stated_config(kind, **changes))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny_models.randomise(model)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            torch.nn.init.normal_(module.weight, mean=1.0, std=0.15)
            torch.nn.init.normal_(module.bias, std=0.15)
    model.save_pretrained(folder)
    if kind == "qwen3_vl_moe":  # as published
        save_file(stored_tensors(model), folder / "model.safetensors", metadata={"format": "pt"})
    save_processor(folder, kind)
    return folder


def save_processor(folder, kind):
    """An image takes 4 to 64 tokens in Qwen's models. In SmolVLM it has 3 or 5 tiles of 4 tokens each."""
    import transformers

    tiny_models.save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(SMOL_TOKENS if kind == "smolvlm" else QWEN_TOKENS, special_tokens=True)
    template = tokenizer.chat_template = TEMPLATE.replace(
        "MARK", SMOL_MARK if kind == "smolvlm" else QWEN_MARK
    )
    if kind == "smolvlm":
        sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
        images = transformers.Idefics3ImageProcessor(**sizes)
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)
    else:
        sizes = {"patch_size": 2, "size": {"shortest_edge": 8 * 8, "longest_edge": 32 * 32}}
        images = transformers.Qwen2VLImageProcessor(**sizes)
        videos = transformers.Qwen3VLVideoProcessor(**sizes)
        processor = transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)
    processor.save_pretrained(folder)


def save_image(path, seed, width=12, height=8):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)).save(path)
    return str(path)


def load_model(folder):
    """transformers' model, with its processor as the attribute `processor`."""
    import transformers

    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    assert not any(report.values()), report
    model.processor = transformers.AutoProcessor.from_pretrained(folder)
    return model


def stored_tensors(model):
    """The weights as published files hold them."""
    tensors = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    if model.config.model_type == "qwen3_vl_moe":
        tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    return tensors


def hidden_states(model, ids, images=(), spans=()):
    """The last hidden states of one row. `spans` are needed only if it has placeholders of no image."""
    ids = torch.tensor([ids])
    if not images:
        return model.model(ids).last_hidden_state[0]
    in_image = ids == IMAGE_TOKEN
    if spans:
        in_image &= torch.tensor([any(a <= i < b for a, b in spans) for i in range(ids.shape[1])])
    opened = [Image.open(path) for path in images]
    inputs = dict(model.processor.image_processor(images=[opened], return_tensors="pt"))
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = in_image.int()
    # transformers takes every placeholder for an image's. So it gets another id, with the right embedding.
    embed = model.get_input_embeddings()
    hook = embed.register_forward_pre_hook(lambda *_: (ids,))
    try:
        return model.model(ids.where(in_image, 0), **inputs).last_hidden_state[0]
    finally:
        hook.remove()


def logprobs(model, prompt, response, images=(), spans=(), temperature=1.0):
    """Without `spans`, the images are in the prompt."""
    spans = spans or [(0, len(prompt))]
    logits = model.lm_head(hidden_states(model, prompt + response, images, spans)[len(prompt) - 1 : -1])
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]


def write_rollouts(folder, path):
    """Writes a rollout file of awkward rows for the model in `folder`, with its images beside it."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    sizes = {"wide": (12, 8), "twin": (12, 8), "tall": (8, 20), "flat": (16, 4), "masked": (8, 8)}
    for seed, (name, size) in enumerate(sizes.items()):
        save_image(path.parent / f"{name}.png", seed, *size)

    def row(group, prompt, response, reward, observed=(), **more):
        """An item is an id or an image's name. The response's images and `observed` ids are not sampled."""
        ids, sampled, images, spans = [], [], [], []
        for index, item in enumerate(prompt + response):
            if index == len(prompt):
                cut = len(ids)
            new = [item]
            if isinstance(item, str):
                image = Image.open(path.parent / f"{item}.png")
                new = processor(text=processor.image_token, images=[image])["input_ids"][0]
                images.append(f"{item}.png")
                spans.append([len(ids), len(ids) + len(new)])
            ids += map(int, new)
            sampled += [isinstance(item, int) and item not in observed] * len(new)
        tokens = {"prompt_ids": ids[:cut], "response_ids": ids[cut:], "response_mask": sampled[cut:]}
        return {"group": group, "reward": reward, "images": images, "image_spans": spans} | tokens | more

    rows = [
        row(0, [1, 5, "wide", 6], [7, 8, 9, 2], 1.0),
        row(1, [1, 5, "twin", 6], [7, 8, 9, 2], 0.0),  # the same ids
        row(0, [1, 5, "wide", 6], [7, IMAGE_TOKEN, 10], 0.0),
        row(1, [1, 5, "twin", 6], [IMAGE_TOKEN, IMAGE_TOKEN, 4], 1.0),
        row(2, [1, 11, IMAGE_TOKEN, 12], [13, 14, 15], 0.5),
        row(2, [1, 11, IMAGE_TOKEN, 12], [16, 2], 2.0),
        row(3, ["tall", 17, "wide", 18, "tall", 19], [20, 21], 0.0, image_spans=None),
        row(3, ["tall", 17, "wide", 18, "tall", 19], [IMAGE_TOKEN, 22, 23], 1.0, image_spans=None),
        # Observations with images, after a placeholder that an earlier turn sampled.
        row(4, [1, IMAGE_TOKEN, 24], [25, IMAGE_TOKEN, 26, "wide", 26, 27, 28], 1.0, observed=[26]),
        row(4, [1, IMAGE_TOKEN, 24], [25, IMAGE_TOKEN, 26, "twin", 26, 27, 28], 0.0, observed=[26]),
        row(4, [1, IMAGE_TOKEN, 24], [29, "flat"], 0.25),
        row(5, [1, "masked", 30], [31, 32], 1.0, mask_sample=True),
        row(5, [1, "masked", 30], [33], 0.0, mask_sample=True),
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
