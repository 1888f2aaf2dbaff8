"""The questions about images that both transformers and the server are asked."""

import base64
import io
import random
from dataclasses import dataclass

from harness.checks import text

SCORED_TOKENS = 32  # at the end of a prompt: the text after its images
ANSWER_TOKENS = 8

_TILES = 5  # along each side of a picture


@dataclass(frozen=True)
class Question:
    """Some pictures, and a text after them."""

    name: str  # for messages
    pictures: tuple[str, ...]  # PNG files in base64
    text: str


def questions(most_images: int) -> list[Question]:
    """Return the questions. The first two differ in nothing but the pixels."""
    words = text.document(SCORED_TOKENS)
    first, second, tall = _picture(0, 200, 140), _picture(1, 200, 140), _picture(2, 110, 260)
    asked = [
        Question("an image", (first,), words),
        Question("a second image of the same size", (second,), words),
        Question("an image of another size", (tall,), words),
    ]
    if most_images > 1:
        asked.append(Question("two images in one prompt", (tall, first), words))
        asked.append(Question("the same image twice", (second, second), words))
    return asked


def _picture(seed: int, width: int, height: int) -> str:
    """Return a PNG file of coloured tiles, in base64."""
    from PIL import Image  # slow to import, and most runs have no image

    generator = random.Random(seed)
    colours = bytes(int(generator.random() * 256) for _ in range(3 * _TILES**2))
    tiles = Image.frombytes("RGB", (_TILES, _TILES), colours)
    file = io.BytesIO()
    tiles.resize((width, height), Image.Resampling.NEAREST).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
