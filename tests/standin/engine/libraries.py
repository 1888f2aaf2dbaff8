"""As much of torch, torch_npu, vLLM and vllm-ascend as the harness's code in a worker touches.

Importing this module puts them in `sys.modules`.
"""

import json
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from types import SimpleNamespace as Fields

from standin import devices

ND, NZ = 2, 29
WEIGHTS_MB = 1000
WEIGHT_NAME = "model.layers.0.self_attn.o_proj.weight"

current = Fields(worker=None, replaying=None)


class Tensor:
    """A few bytes that claim to be all the weights."""

    shape = (8,)

    def __init__(self, data, dtype="torch.bfloat16", npu_format=ND):
        self.data, self.dtype, self.npu_format = data, dtype, npu_format

    def numel(self):
        return WEIGHTS_MB * 2**20

    def element_size(self):
        return 1

    def data_ptr(self):
        return id(self)

    def tolist(self):
        return list(self.data)

    def _itself(self, *_):
        return self

    detach = cpu = __getitem__ = _itself


class Model:
    """One row-parallel layer, which also holds the experts."""

    def __init__(self, folder, dtype, npu_format, expert_shards):
        if experts := json.loads(Path(folder, "config.json").read_text()).get("num_experts"):
            self.global_num_experts, self.local_num_experts = experts, experts // expert_shards
        self.weight = Tensor(b"", dtype, npu_format)
        self.load_weights(load_file(f"{folder}/model.safetensors").items())

    def load_weights(self, tensors):
        self.weight.data = dict(tensors)[WEIGHT_NAME].data

    def named_modules(self):
        return [(WEIGHT_NAME.removesuffix(".weight"), self)]

    def modules(self):
        return [self]

    def named_parameters(self, recurse=True):
        return [(WEIGHT_NAME, self.weight)]

    def parameters(self):
        return [self.weight]

    def named_buffers(self):
        return []


class NPUGraph:
    def replay(self):
        pass


def replay_graph(kind):
    current.replaying = kind
    NPUGraph().replay()


def load_file(path):
    with Path(path).open("rb") as file:
        (name,) = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {name: Tensor(file.read())}


def _mem_get_info():
    total = devices.facts()["memory_mb"]
    return (total - devices.IDLE_MB - current.worker.memory.megabytes) * 2**20, total * 2**20


def _allocator():
    return Fields(
        pointer_to_data={
            current.worker.model.weight.data_ptr(): Fields(cpu_backup_tensor=current.worker.backup)
        }
    )


def _group(kind):
    parallel, rank = current.worker.parallel_config, current.worker.rank
    size, place = {
        "tp": (parallel.tensor_parallel_size, rank % parallel.tensor_parallel_size),
        "pp": (parallel.pipeline_parallel_size, rank // parallel.tensor_parallel_size),
        "dp": (parallel.data_parallel_size, parallel.data_parallel_rank),
    }[kind]
    return Fields(world_size=size, rank_in_group=place)


_npu = Fields(
    NPUGraph=NPUGraph,
    mem_get_info=_mem_get_info,
    device_count=lambda: 0 if devices.facts()["broken"] else devices.facts()["cards"],
)
_MODULES = {
    "torch": {"npu": _npu},
    "torch_npu": {"npu": _npu, "get_npu_format": lambda tensor: tensor.npu_format},
    "torch_npu.op_plugin.atb._atb_ops": {"_register_atb_extensions": lambda: None},
    "safetensors.torch": {"load_file": load_file},
    "vllm.distributed.parallel_state": {
        f"get_{kind}_group": partial(_group, kind) for kind in ("tp", "pp", "dp")
    },
    "vllm.forward_context": {
        "get_forward_context": lambda: Fields(cudagraph_runtime_mode=Fields(name=current.replaying))
    },
    "vllm.model_executor.layers.linear": {"RowParallelLinear": Model},
    "vllm_ascend.ascend_config": {
        "get_ascend_config": lambda: Fields(weight_nz_mode=current.worker.vllm_config.nz_mode)
    },
    "vllm_ascend.device_allocator.camem": {"CaMemAllocator": Fields(get_instance=_allocator)},
    "vllm_ascend.envs": {},
}
for _name, _members in _MODULES.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members)
