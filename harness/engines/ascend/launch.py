"""Write a case's launch as one release of vllm-ascend reads it."""

from collections.abc import Mapping
from typing import Any

from harness.engines.ascend.connector import transfer_config
from harness.engines.ascend.release import CUDAGRAPH_MODES, Release
from harness.engines.launch import Launch, LaunchContext, vllm_launch
from harness.errors import HarnessError
from harness.matrix.case import Case
from harness.matrix.parallel import TRANSFER
from harness.platforms.npu_smi import Chip

NZ_VARIABLE = "VLLM_ASCEND_ENABLE_NZ"
ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"

# HCCL's default of 60000 is shared by every job, and lies among Linux's ephemeral ports.
FIRST_HCCL_PORT = 61000
PORTS_PER_BLOCK = 100
BLOCKS = 45

# Inherited variables that would make a case something other than its label, or collide between servers.
ALWAYS_UNSET = (
    NZ_VARIABLE,
    "VLLM_BATCH_INVARIANT",  # turns NZ off
    "VLLM_CONFIGURE_LOGGING",
    "VLLM_LOGGING_CONFIG_PATH",
    "VLLM_DP_SIZE",
    "VLLM_DP_RANK",
)
DISABLE_GRAPHS = ("ASCEND_LAUNCH_BLOCKING", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")


def ascend_launch(
    case: Case, context: LaunchContext, release: Release, soc: str, chips: Mapping[int, Chip]
) -> Launch:
    """Return the launch. ``chips`` has the physical place of each logical card, if that is known."""
    if context.node and context.node.splits_a_dp_rank(case.parallel) and not release.has("nnodes"):
        raise HarnessError(
            f"{case.id} needs one DP rank to span hosts, which vllm-ascend {release} cannot do."
        )
    default_env = {
        "VLLM_LOGGING_LEVEL": "INFO",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a child forked after NPU initialisation cannot use one
        **_network(case, context),
    }
    env = {
        "ASCEND_RT_VISIBLE_DEVICES": ",".join(
            map(str, sorted(context.cards))
        ),  # any other order hides them all
        **_hccl_ports(_port_block(context, chips), soc),
        **_caches(case, context),
    }
    if case.nz is not None and release.has("nz_variable"):
        env[NZ_VARIABLE] = str(case.nz)
    if case.sleep and ALLOCATOR in case.env:
        env[ALLOCATOR] = _without_expandable_segments(case.env[ALLOCATOR])
    unset = list(ALWAYS_UNSET)
    if case.graph != "eager":
        unset += DISABLE_GRAPHS
    if case.sleep:
        unset.append(ALLOCATOR)
    options = _options(case, release)
    if context.part:
        options[TRANSFER] = transfer_config(case, context.part)
    return vllm_launch(
        case,
        context,
        default_options={"quantization": "ascend" if case.model.quantization else None},
        options=options,
        default_env=default_env,
        env=env,
        unset=tuple(name for name in unset if name not in env and name not in case.env),
    )


def _options(case: Case, release: Release) -> dict[str, Any]:
    # Newer releases bind by default, which can stop the host's irqbalance.
    config: dict[str, Any] = {"enable_cpu_binding": case.additional_config.get("enable_cpu_binding", False)}
    options: dict[str, Any] = {"additional-config": config}
    if case.graph == "ge":
        config["torchair_graph_config"] = {"enabled": True}
    elif case.graph not in (None, "eager"):
        options["compilation-config"] = {"cudagraph_mode": CUDAGRAPH_MODES[case.graph]}
    if case.nz is not None and release.has("nz_key"):
        config["weight_nz_mode"] = case.nz
    return options


def _network(case: Case, context: LaunchContext) -> dict[str, str]:
    if node := context.node:
        interface = node.interface
        return {"HCCL_IF_IP": node.address, "HCCL_SOCKET_IFNAME": interface, "TP_SOCKET_IFNAME": interface}
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if case.serve.get("distributed-executor-backend") == "ray":
        # A cluster that is already running would place workers on cards that are not ours. The second
        # switch, despite its name, keeps Ray on loopback on Linux too.
        return {**loopback, "RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return loopback


def _port_block(context: LaunchContext, chips: Mapping[int, Chip]) -> int:
    """Return the number of a block of ports that no other server uses."""
    if context.node:
        return context.part.instance if context.part else context.node.ports[0]
    # Containers on the host's network each have a logical card 0, so the physical place is better. Some
    # hosts number their boards sparsely, though, and then two cards could fall in one block.
    blocks = {card: (2 * board + die) % BLOCKS for card, (board, die) in chips.items()}
    # The servers of external DP ranks form one HCCL group, so they share a block.
    first = context.part.first_card if context.part else min(context.cards)
    if len(set(blocks.values())) < len(blocks):
        return first
    return blocks.get(first, first)


def _hccl_ports(block: int, soc: str) -> dict[str, str]:
    first = FIRST_HCCL_PORT + block % BLOCKS * PORTS_PER_BLOCK
    ports = {"HCCL_IF_BASE_PORT": str(first)}
    if soc != "310p":  # which has only the base port
        span = f"{first}-{first + PORTS_PER_BLOCK - 1}"
        ports |= {"HCCL_HOST_SOCKET_PORT_RANGE": span, "HCCL_NPU_SOCKET_PORT_RANGE": span}
    return ports


def _caches(case: Case, context: LaunchContext) -> dict[str, str]:
    """Return private cache folders, since graphs that were compiled for other settings break start-up."""
    caches = {
        "VLLM_CACHE_ROOT": context.scratch / "vllm",
        "TORCHINDUCTOR_CACHE_DIR": context.scratch / "inductor",
    }
    if case.graph == "ge":  # each GE start deletes its cache
        caches["TORCHAIR_CACHE_HOME"] = context.scratch
    return {name: str(folder) for name, folder in caches.items()}


def _without_expandable_segments(settings: str) -> str:
    """Turn expandable segments off. Sleep mode's allocator cannot load a model with them."""
    return settings.replace("expandable_segments:True", "expandable_segments:False")
