"""What vLLM loads in each of a server's processes, through the entry points beside this package."""

from __future__ import annotations

import faulthandler
import functools
import gc
import os
import signal
import socket
import sys
from typing import Any

_OBJECTS_BETWEEN_COLLECTIONS = 200_000

_usual_thresholds: list[int] = []


def platform() -> str | None:
    is_cpu = os.environ.get("NPU_MATRIX_PLATFORM") == "cpu"
    return "npu_matrix_engine.cpu.platform.SharedCpuPlatform" if is_cpu else None


def register() -> None:
    faulthandler.register(signal.SIGURG, file=2, all_threads=True)  # the harness asks when a server freezes
    keep_stores_on_loopback()
    if _usual_thresholds:
        gc.freeze()  # as vLLM does at the end of its start. Later collections then skip what is imported.
        gc.set_threshold(*_usual_thresholds)
        _usual_thresholds.clear()


def defer_garbage_collection() -> None:
    """Collect seldom until vLLM loads its plugins. Importing it makes many objects, and little garbage."""
    if "vllm" not in sys.modules:
        _usual_thresholds.extend(gc.get_threshold())
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@functools.cache
def keep_stores_on_loopback() -> None:
    """torch's TCPStore, where ranks meet, listens on every interface whatever host it is given.

    It asks for no password. So when its host is loopback, it is handed a socket that is bound there.
    """
    from torch.distributed import TCPStore

    create = TCPStore.__init__

    def create_on_loopback(store: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(("host_name", "port", "world_size", "is_master"), args)), **kwargs}
        host = given["host_name"].replace("localhost", "127.0.0.1")
        if host.startswith("127.") and given.get("is_master") and given.get("master_listen_fd") is None:
            try:
                listener = socket.create_server((host, given["port"]))
            except OSError:  # torch either shares the store that this process has there, or says why not
                pass
            else:
                kwargs["master_listen_fd"] = listener.detach()
        try:
            create(store, *args, **kwargs)
        except (
            NotImplementedError
        ):  # torch 2.7, which vllm-ascend 0.11 pins, takes a socket only without libuv
            create(store, *args, **{**kwargs, "use_libuv": False})

    TCPStore.__init__ = create_on_loopback
