"""Draws pictures of shapes and words, so that no benchmark or test needs a file from elsewhere."""

import base64
import io
import random
from typing import Any

from PIL import Image, ImageDraw, ImageFont

_COLOURS = ("red", "green", "blue", "orange", "purple", "black", "gold", "teal")
_WORDS = ("OPEN", "EXIT", "HELLO", "STOP", "SALE", "NORTH", "TIDE", "MENU")


def draw(rng: random.Random, size: tuple[int, int] = (640, 480)) -> Image.Image:
    """Returns a new picture of a few shapes and a word."""
    width, height = size
    picture = Image.new("RGB", size, rng.choice(("white", "ivory", "lightblue", "lightgrey")))
    pen = ImageDraw.Draw(picture)
    for _ in range(rng.randint(1, 3)):
        left = rng.uniform(0, 0.6) * width
        top = rng.uniform(0.3, 0.6) * height
        box = (left, top, left + rng.uniform(0.2, 0.4) * width, top + rng.uniform(0.2, 0.4) * height)
        rng.choice((pen.ellipse, pen.rectangle))(box, fill=rng.choice(_COLOURS))
    font = ImageFont.load_default(max(4, min(size) // 5))
    pen.text((width / 10, height / 20), rng.choice(_WORDS), fill=rng.choice(_COLOURS), font=font)
    return picture


def png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def image_part(picture: Image.Image) -> dict[str, Any]:
    """Returns the picture as a part of a message, in OpenAI's form."""
    url = f"data:image/png;base64,{base64.b64encode(png(picture)).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
