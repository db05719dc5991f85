"""An environment that answers each turn with a picture, which depends on the turn's text."""

import io
import zlib

from PIL import Image

from megarl.envs import Step


class Pictures:
    async def reset(self, prompt):
        return prompt.messages

    async def step(self, turn):
        number = zlib.crc32(turn.text.encode())
        Image.new("RGB", (8, 4 + number % 9), number % 2**24).save(file := io.BytesIO(), "PNG")
        parts = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": "w9"}]
        return Step([{"role": "user", "content": parts}], reward=number % 3)
