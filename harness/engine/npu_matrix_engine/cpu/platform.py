"""vLLM's CPU platform, with sleep mode allowed and our worker and communicator in place."""

from __future__ import annotations

import functools
import os
import time
from typing import Any

from vllm.platforms.cpu import CpuPlatform


class SharedCpuPlatform(CpuPlatform):
    # Small helpers would each be compiled by g++ on first use, which takes seconds. The model still is.
    simple_compile_backend = "eager"

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "npu_matrix_engine.cpu.communicator.Communicator"

    @classmethod
    @functools.cache  # it scans every module, so a warm interpreter does it for all its workers
    def register_triton_kernel_overrides(cls) -> None:
        super().register_triton_kernel_overrides()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "npu_matrix_engine.cpu.worker.Worker"
        executor = parallel.distributed_executor_backend
        start_method = os.getenv("VLLM_WORKER_MULTIPROC_METHOD")
        super().check_and_update_config(vllm_config)
        if start_method == "fork":
            # Stock vLLM spawns every worker afresh, even a lone one, only to bind its OpenMP threads.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
            parallel.distributed_executor_backend = executor
        _stop_spinning()


def _stop_spinning() -> None:
    """After each message, a reader of vLLM's queues spins for a second, on a core that a rank needs."""
    from vllm.distributed.device_communicators import shm_broadcast

    shm_broadcast.sched_yield = functools.partial(time.sleep, 0.0005)
