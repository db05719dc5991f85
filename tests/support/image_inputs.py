"""Images in the forms that users give them, and a vision model's files around the scripted tokenizer."""

import base64
import io
import json

import numpy as np
from PIL import Image

from tests.support import scripted_model, vision_models

_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
TEMPLATE = scripted_model.WITH_TOOLS.replace("{{ m.content.split('</think>')[-1] }}", _CONTENT)


def picture(seed, width=12, height=8):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(encoded(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def pixels_in(paths):
    return [Image.open(path).tobytes() for path in paths]


def pixels_of(images):
    return [image.tobytes() for image in images]


def text(words):
    return {"type": "text", "text": words}


def save_files(folder, kind):
    """All but the weights. Returns transformers' processor, as the reference for token ids."""
    import transformers

    vision_models.save_processor(folder, kind)
    is_smol = kind == "smolvlm"
    template = TEMPLATE.replace("MARK", vision_models.SMOL_MARK if is_smol else vision_models.QWEN_MARK)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        scripted_model.save_tokenizer(folder, template), chat_template=template
    )
    tokenizer.add_tokens(
        vision_models.SMOL_TOKENS if is_smol else vision_models.QWEN_TOKENS, special_tokens=True
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    config = vision_models.stated_config(kind, vocab_size=len(tokenizer))
    (folder / "config.json").write_text(json.dumps(config | {"image_token_id": len(scripted_model.VOCAB)}))
    return transformers.AutoProcessor.from_pretrained(folder)


def reference_ids(processor, messages, add_generation_prompt=True):
    """`messages` have parts such as {"type": "image", "image": one of Pillow's}."""
    rendered = processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
    parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    return [int(token) for token in processor(text=rendered, images=images)["input_ids"][0]]
