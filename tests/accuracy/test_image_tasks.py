import base64
import io
from pathlib import Path

import pytest
from PIL import Image

from harness.errors import HarnessError

TASK = {"name": "colours", "include_path": str(Path(__file__).parent / "tasks")}


def test_each_item_is_sent_with_its_own_image(bench):
    server = bench.server(**TASK, apply_chat_template=True)
    tokenize = server.post

    def post(path, body=None, *, rank=None):
        if path != "/v1/chat/completions":
            return tokenize(path, body)
        picture, question = body["messages"][-1]["content"]
        assert question == {"type": "text", "text": "What colour is it?"}
        file = base64.b64decode(picture["image_url"]["url"].removeprefix("data:image/png;base64,"))
        red, _, _ = Image.open(io.BytesIO(file)).getpixel((0, 0))
        return {"choices": [{"index": 0, "message": {"content": "red" if red else "blue"}}]}

    server.post = post
    (score,) = bench.check(server, recording=True)
    assert (score.score, score.items_used) == (1, 20)


def test_images_need_a_chat(bench):
    with pytest.raises(HarnessError, match="Set apply_chat_template: true"):
        bench.check(bench.server(**TASK), recording=True)
