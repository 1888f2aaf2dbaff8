"""Faults that a running server takes on when `fault.json` names them. Only the engine imports this."""

import json
import os
import time
from pathlib import Path
from typing import Any

from npu_matrix_engine.cpu.worker import Worker

_PREFILL_TOKENS = 8
_ALWAYS_SECONDS = 0.001  # on a busy host, getting the core back takes a while, so both builds give it up


def _planted(name: str) -> float:
    file = Path(os.environ["NPU_MATRIX_SCRATCH"], "fault.json")
    return float(json.loads(file.read_bytes()).get(name, 0)) if file.exists() else 0


class Delay:
    """Holds each answer back for a share of the time that it took, so the slowdown's true size is known."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        began = time.perf_counter()

        async def send_late(message: Any) -> None:
            if message["type"] == "http.response.start":
                time.sleep(_ALWAYS_SECONDS + _planted("every request") * (time.perf_counter() - began))
            await send(message)

        await self._app(scope, receive, send_late)


class FaultyWorker(Worker):
    scale = 1.0

    def execute_model(self, scheduled: Any) -> Any:
        self.scale_one_matrix(1 + _planted("weights"))
        began = time.perf_counter()
        output = super().execute_model(scheduled)
        tokens = list(scheduled.num_scheduled_tokens.values())
        if max(tokens, default=0) > _PREFILL_TOKENS:
            share = _planted("prefill")
        else:
            share = _planted(f"batch of {len(tokens)}")
        if share:
            time.sleep(share * (time.perf_counter() - began))
        return output

    def scale_one_matrix(self, scale: float) -> None:
        if scale != self.scale:
            self.get_model().model.layers[0].mlp.down_proj.weight.data.mul_(scale / self.scale)
            self.scale = scale
