"""What a warm interpreter does ahead of any case. Nothing here may start a thread or compute a tensor."""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import os

# For the API server, the engine core and the workers. One that is missing here only costs each case time.
_CPU_MODULES = (
    *(
        f"vllm.entrypoints.cli.{name}"
        for name in ("benchmark.main", "launch", "openai", "run_batch", "serve")
    ),
    "vllm.entrypoints.launchers.run_batch",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.serve.profile.api_router",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "npu_matrix_engine.cpu.communicator",
    "npu_matrix_engine.cpu.worker",
)

# On the emulated device: what `vllm serve` imports before vllm-ascend patches it, and libraries that it
# leaves alone. Each release lacks some of them.
_EMULATED_MODULES = (
    *(
        f"vllm.entrypoints.cli.{name}"
        for name in ("benchmark.main", "launch", "openai", "run_batch", "serve")
    ),
    "torch._inductor.compile_fx",
    "torch.distributed.run",
    "transformers.modeling_utils",
    "numba",
    "pandas",
    "scipy.stats",
    "torchvision",
)


def preload() -> None:
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # so that workers inherit all this, too
    gc.disable()
    if os.environ.get("NPU_MATRIX_PLATFORM") == "cpu":
        for name in _CPU_MODULES:
            importlib.import_module(name)
        importlib.import_module("vllm.platforms").current_platform.register_triton_kernel_overrides()
    else:
        for name in _EMULATED_MODULES:
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(name)
        _import_ascend_worker()
    _inspect_models_in_process()
    gc.freeze()  # collections in a fork then skip these objects, and leave their pages shared
    gc.enable()


def _import_ascend_worker() -> None:
    """Import it after the plugins have made their patches, as a worker process does."""
    importlib.import_module("vllm.plugins").load_general_plugins()
    importlib.import_module("vllm.platforms").current_platform.pre_register_and_update()
    for name in ("vllm_ascend.worker.worker", "vllm_ascend.worker.worker_v1"):
        if importlib.util.find_spec(name):
            importlib.import_module(name)


def _inspect_models_in_process() -> None:
    """vLLM starts a new interpreter to look at a model's class, only to keep CUDA out of this one."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
