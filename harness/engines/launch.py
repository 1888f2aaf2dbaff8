"""A launch: the command and variables of one server. This part is the same for every engine."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.matrix.case import Case
from harness.matrix.features import in_model_folder
from harness.matrix.parallel import DECODE, EXTERNAL_DP, PREFILL, TRANSFER, Parallel
from harness.matrix.settings import merge_all

KV_ROLES = {PREFILL: "kv_producer", DECODE: "kv_consumer"}


def node_count(parallel: Parallel, cards_per_host: int) -> int:
    """Return the fewest hosts with equal shares. vLLM needs a share to be whole DP ranks, or part of one."""
    if parallel.roles:
        _, last = spans(parallel, cards_per_host)[-1]
        return last.first_host + last.hosts
    per_rank = parallel.cards_per_rank
    for share in range(cards_per_host, 1, -1):
        fits_ranks = share % per_rank == 0 or per_rank % share == 0
        if fits_ranks and parallel.cards % share == 0:
            return parallel.cards // share
    return parallel.cards


@dataclass(frozen=True)
class Span:
    """The hosts and cards of one part of a pair. Both are counted from 0 among those of the case."""

    first_host: int
    hosts: int
    first_card: int  # on each of its hosts
    cards: int  # on each of its hosts


def spans(pair: Parallel, cards_per_host: int) -> list[tuple[str, Span]]:
    """Return the role and place of each prefiller and decoder. They share a host where they fit."""
    placed = []
    host = used = 0
    for role, layout in pair.roles.items():
        hosts = node_count(layout, cards_per_host)
        for _ in range(pair.copies(role)):
            if used and used + layout.cards > cards_per_host:
                host, used = host + 1, 0
            placed.append((role, Span(host, hosts, used, layout.cards // hosts)))
            host += hosts - 1
            used += layout.cards
    return placed


@dataclass(frozen=True)
class PairPart:
    """What one server of a pair is told of its place in it."""

    name: str
    # These are the same for all servers of one prefiller or decoder.
    instance: int  # its number among the case's prefillers and decoders
    first_card: int
    dp_rank: int | None  # set if each DP rank is a server
    dp_port: int
    kv_port: int  # the first of `kv_port_count` free ones
    host: int = 0  # which of the case's hosts takes this server's requests

    def options(self, case: Case, context: "LaunchContext") -> dict[str, Any]:
        """Return this server's `vllm serve` options, which override all others."""
        options: dict[str, Any] = {
            TRANSFER: {"kv_role": KV_ROLES[case.role], "engine_id": f"{context.served_name}-{self.name}"},
            EXTERNAL_DP: None,  # a rank implies it, and vLLM refuses it without DP
        }
        if self.dp_rank is not None:
            options["data-parallel-rank"] = self.dp_rank
            options["data-parallel-address"] = context.node.leader if context.node else "127.0.0.1"
            options["data-parallel-rpc-port"] = self.dp_port
        return options


def kv_port_count(parallel: Parallel) -> int:
    """Return how many ports a connector may listen on: one for each worker, and one for each DP rank."""
    return parallel.cards + parallel.dp


@dataclass(frozen=True)
class Node:
    """One host's part in a launch that spans several."""

    count: int
    rank: int  # 0 is the leader, which serves HTTP
    leader: str  # the leader's IP address
    ports: tuple[int, int]  # free on the leader: for torch.distributed, and for the DP handshake
    address: str  # this host's IP address, and the interface that has it
    interface: str

    def options(self, parallel: Parallel) -> dict[str, Any]:
        """Return this host's `vllm serve` options, which override all others."""
        options: dict[str, Any] = {}
        if self.count == 1:  # a server of a pair whose other servers are on other hosts
            return options
        if self.rank:
            options |= {"headless": True, "api-server-count": None}
        if parallel.dp > 1:
            options |= {"data-parallel-address": self.leader, "data-parallel-rpc-port": self.ports[1]}
        if self.splits_a_dp_rank(parallel):
            return options | {
                "nnodes": self.count,
                "node-rank": self.rank,
                "master-addr": self.leader,
                "master-port": self.ports[0],
            }
        # A start rank on the leader would make vLLM balance over the leader's ranks alone.
        local = parallel.dp // self.count
        return options | {
            "data-parallel-size-local": local,
            "data-parallel-start-rank": self.rank * local or None,
        }

    def splits_a_dp_rank(self, parallel: Parallel) -> bool:
        """Return whether one DP rank spans hosts. That needs --nnodes, which older releases lack."""
        return parallel.dp < self.count

    @property
    def env(self) -> dict[str, str]:
        return {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": self.interface}


@dataclass(frozen=True)
class LaunchContext:
    """The cards, port and folders that one launch has to itself."""

    cards: tuple[int, ...]
    port: int
    served_name: str  # unique, so that an answer proves which server gave it
    model_path: str
    scratch: Path  # working directory, sockets, caches and evidence; removed with the case
    node: Node | None = None  # this host's part, when the case spans several
    part: PairPart | None = None  # set for a server of a pair

    @property
    def address(self) -> str:
        """Return where the server takes requests: on loopback, unless its relay may be on another host."""
        return self.node.address if self.part and self.node else "127.0.0.1"

    @classmethod
    def example(cls, case: Case) -> "LaunchContext":
        """Return a made-up context, for plans and for telling whether two launches are the same."""
        model_path = case.model.source or f"generated/{case.model.generated}"
        return cls(tuple(range(case.cards)), 8000, "npu-matrix", model_path, Path("/tmp/npu-matrix"))


@dataclass(frozen=True)
class Launch:
    """The command and variables that start one server."""

    argv: tuple[str, ...]  # begins "vllm", "serve"; the server runs it with the engine's interpreter
    env: Mapping[str, str]  # over the inherited environment
    unset: tuple[str, ...] = ()  # inherited variables that would make the case differ from its label
    read_late: tuple[str, ...] = ()  # variables that no import reads, so a warm interpreter can take them


def vllm_launch(
    case: Case,
    context: LaunchContext,
    *,
    default_options: Mapping[str, Any],
    options: Mapping[str, Any],
    default_env: Mapping[str, str],
    env: Mapping[str, str],
    unset: tuple[str, ...] = (),
) -> Launch:
    """Return the launch. The matrix overrides the defaults; ``options`` and ``env`` override the matrix."""
    parallel = case.parallel
    states_dtype = "dtype" in case.serve or "dtype" in case.model.model_fields_set
    # An option that is None is left out.
    ours = {
        "host": context.address,
        "port": context.port,
        "served-model-name": context.served_name,
        "worker-extension-cls": "npu_matrix_engine.probe.Probe",
        "dtype": case.dtype if states_dtype else None,
        "tensor-parallel-size": parallel.tp,
        "pipeline-parallel-size": parallel.pp if parallel.pp > 1 else None,
        "prefill-context-parallel-size": parallel.pcp if parallel.pcp > 1 else None,
        "data-parallel-size": parallel.dp if parallel.dp > 1 else None,
        "enable-expert-parallel": parallel.ep or None,
        "enforce-eager": case.graph == "eager" or None,
        "enable-sleep-mode": bool(case.sleep) or None,
    }
    # Each extra API server costs start-up time, and hides the others' requests from /metrics.
    defaults = {"api-server-count": 1} if parallel.dp > 1 else {}
    serve = in_model_folder(case.serve, context.model_path)
    written = {**serve, "additional-config": case.additional_config or None}
    of_node = context.node.options(parallel) if context.node else {}
    of_part = context.part.options(case, context) if context.part else {}
    merged = merge_all([defaults, dict(default_options), written, ours, dict(options), of_node, of_part])
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        **default_env,
        **case.env,
        "VLLM_SERVER_DEV_MODE": "1",
        **env,
    }
    if context.node:
        variables |= context.node.env
    argv = ("vllm", "serve", context.model_path, *serve_arguments(dict(sorted(merged.items()))))
    return Launch(argv, variables, unset)


def serve_arguments(options: Mapping[str, Any]) -> list[str]:
    """Return `vllm serve` options as command-line arguments."""
    arguments = []
    for name, value in options.items():
        arguments.append(f"--no-{name}" if value is False else f"--{name}")
        if isinstance(value, list):
            arguments += map(_argument, value)
        elif not isinstance(value, bool):
            arguments.append(_argument(value))
    return arguments


def _argument(value: Any) -> str:
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else str(value)
