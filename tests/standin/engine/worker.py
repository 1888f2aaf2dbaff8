"""A worker process. The harness's real worker extension is mixed into it, as vLLM does."""

import argparse
import json
import multiprocessing
import os
import pkgutil
import signal
import time
import traceback
import zlib
from types import SimpleNamespace as Fields

from standin import devices, faults, libraries
from standin.libraries import ND, NZ, Model

KV_CACHE_MB = 8000
WAKE_REFUSAL = (
    "FRACTAL_NZ mode is enabled. This may cause model parameter precision issues in the RL scenarios."
)


def read_config(arguments):
    """The parts of a VllmConfig that the harness looks at."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    numbers = {"port": 8000, "max-model-len": 256, "max-num-seqs": 8, "max-num-batched-tokens": 128}
    numbers |= {f"{kind}-parallel-size": 1 for kind in ("tensor", "pipeline", "data")}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("additional-config", "compilation-config"):
        parser.add_argument(f"--{name}", type=json.loads, default={})
    for name in ("enforce-eager", "enable-expert-parallel", "enable-sleep-mode"):
        parser.add_argument(f"--{name}", action="store_true")
    for name in ("served-model-name", "worker-extension-cls", "quantization", "dtype"):
        parser.add_argument(f"--{name}")
    given = parser.parse_known_args(arguments[1:])[0]
    traits = devices.facts()["traits"]
    ge = "ge" in traits and given.additional_config.get("torchair_graph_config", {}).get("enabled")
    mode = (
        "NONE" if given.enforce_eager or ge else given.compilation_config.get("cudagraph_mode", "PIECEWISE")
    )
    nz_mode = int(os.environ.get("VLLM_ASCEND_ENABLE_NZ", 1)) if "nz_variable" in traits else 1
    flat = vars(given) | {"model": arguments[0], "dtype": f"torch.{given.dtype or 'bfloat16'}"}
    return Fields(
        address=("127.0.0.1", given.port),
        ge=ge,
        nz_mode=given.additional_config.get("weight_nz_mode", nz_mode) if "nz_key" in traits else nz_mode,
        model_config=Fields(**flat, hf_text_config=Fields(hidden_size=4)),
        scheduler_config=Fields(**flat),
        parallel_config=Fields(**flat, world_size=given.tensor_parallel_size * given.pipeline_parallel_size),
        cache_config=Fields(block_size=16, enable_prefix_caching=True),
        compilation_config=Fields(
            cudagraph_mode=Fields(name=mode),
            cudagraph_capture_sizes=given.compilation_config.get("cudagraph_capture_sizes", [1, 2, 4]),
        ),
    )


class Worker:
    def __init__(self, config, dp_rank, rank):
        self.vllm_config, self.rank = config, rank
        self.model_config, self.parallel_config = config.model_config, config.parallel_config
        self.parallel_config.data_parallel_rank = dp_rank
        self.index = dp_rank * self.parallel_config.world_size + rank
        self.device = Fields(type="npu")
        self.card = int(os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")[self.index])
        self.memory = devices.Allocation(self.card)
        self.backup = None
        self.steps = 0

        self.graph = config.compilation_config.cudagraph_mode
        if self.has("wrong_graph"):
            self.graph.name = "NONE" if self.graph.name == "PIECEWISE" else "PIECEWISE"
        compiled = config.ge and not self.has("wrong_graph")
        self.model_runner = Fields(torchair_compiled_model=compiled or None)
        quantized = bool(self.model_config.quantization)
        converted = (config.nz_mode >= (1 if quantized else 2)) != self.has("wrong_nz")
        dtype = "torch.int8" if quantized else self.model_config.dtype
        layout = self.parallel_config
        shards = (
            layout.data_parallel_size * layout.tensor_parallel_size if layout.enable_expert_parallel else 1
        )
        self.model = Model(self.model_config.model, dtype, NZ if converted else ND, shards)
        self.memory.resize(libraries.WEIGHTS_MB + KV_CACHE_MB)

    def has(self, fault):
        return faults.has(fault, self.index)

    def check_health(self):
        pass

    def execute_dummy_batch(self):
        pass

    def get_model(self):
        return self.model

    def execute_model(self):
        """Gives a digest of the weights, from which the answer follows."""
        self.steps += 1
        if self.steps > 1 and self.has("freeze"):
            time.sleep(3600)
        if self.steps > 1 and self.has("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.graph.name != "NONE" and not self.has("no_replay"):
            libraries.replay_graph("PIECEWISE" if self.graph.name == "PIECEWISE" else "FULL")
        return zlib.crc32(self.model.weight.data) + self.has("wrong_logprobs")

    def sleep(self, level):
        if not self.has("idle_sleep"):
            weight = self.model.weight
            self.backup = libraries.Tensor(weight.data) if level == 1 else None
            weight.data = bytes(len(weight.data))
            self.memory.resize(0)

    def wake_up(self, tags):
        if self.vllm_config.nz_mode:
            raise ValueError(WAKE_REFUSAL)
        if "weights" in tags and self.backup:
            self.model.weight.data, self.backup = self.backup.data, None
        if not self.has("idle_sleep"):
            sizes = {"weights": libraries.WEIGHTS_MB, "kv_cache": KV_CACHE_MB}
            self.memory.resize(self.memory.megabytes + sum(sizes[tag] for tag in tags))

    def reload_weights(self, weights_path):
        self.model.load_weights(libraries.load_file(f"{weights_path}/model.safetensors").items())


class WorkerProcess:
    def __init__(self, config, dp_rank, rank):
        signal.signal(signal.SIGCHLD, _exit_with_worker)
        self._pipe, theirs = multiprocessing.Pipe()
        if os.fork() == 0:
            try:
                self._pipe.close()
                _work(theirs, config, dp_rank, rank)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()

    def call(self, method, arguments, keywords):
        self._pipe.send((method, arguments, keywords))
        result = self._pipe.recv()
        if isinstance(result, Exception):
            raise RuntimeError(f"Worker failed with error '{result}'")
        return result


def _work(pipe, config, dp_rank, rank):
    extension = pkgutil.resolve_name(config.model_config.worker_extension_cls)
    worker = libraries.current.worker = type("NPUWorker", (Worker, extension), {})(config, dp_rank, rank)
    while True:
        method, arguments, keywords = pipe.recv()
        try:
            pipe.send(getattr(worker, method)(*arguments, **keywords))
        except Exception as error:
            traceback.print_exc()
            pipe.send(error)


def _exit_with_worker(*_):
    if os.waitpid(-1, os.WNOHANG)[0]:  # the signal also comes when one is stopped
        print("ERROR Worker proc VllmWorker died unexpectedly, shutting down executor.")
        os._exit(1)
