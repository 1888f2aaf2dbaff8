"""Gives each server of a pair its cards and ports, and starts the relay and the proxy in front of them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from harness.engines.launch import LaunchContext, PairPart, kv_port_count
from harness.engines.pair import PlacedServer, place_servers
from harness.errors import HarnessError
from harness.interpreter import find_packages
from harness.matrix.case import Case
from harness.matrix.parallel import ROLES
from harness.matrix.proxy import fill_in
from harness.services.pair import Pair, Side
from harness.services.ports import PortBlocks
from harness.services.process import ServerProcess
from harness.services.starter import Starter


def server_sites(
    starter: Starter, case: Case, site: LaunchContext, ports: PortBlocks
) -> Iterator[tuple[PlacedServer, LaunchContext]]:
    """Yield each server of a pair with its share of the site. All have the site's model name."""
    placements = place_servers(case, len(site.cards))
    on_one_host = len(site.cards) >= case.cards
    for number, placed in enumerate(placements):
        span = placed.span
        if not placed.dp_rank:  # the first server of a prefiller or decoder: its other ranks share these
            first, master_port, dp_port = span, ports.take(), ports.take()
            kv_port = ports.take(kv_port_count(placed.case.parallel))
        first_card = site.cards[first.first_card]
        part = PairPart(
            placed.name, placed.instance, first_card, placed.dp_rank, dp_port, kv_port, span.first_host
        )
        own = replace(
            site,
            cards=site.cards[span.first_card : span.first_card + span.cards],
            port=ports.take(),
            scratch=_beside(site, str(number)),
            part=part,
            node=None if on_one_host else starter.node(span, first.first_host, (master_port, dp_port)),
        )
        yield placed, own


def start_proxy(
    starter: Starter, case: Case, site: LaunchContext, sides: Sequence[Side], ports: PortBlocks, folder: Path
) -> tuple[ServerProcess, str]:
    """Start the proxy that the matrix names, and return it with its URL."""
    host, port = starter.address, ports.take()  # a decoder on another host may call it back
    values = {"host": [host], "port": [str(port)], "spare_port": [str(ports.take())]}
    for role in ROLES:
        urls = [side.server.url for side in sides if side.role == role]
        values[f"{role}_urls"] = urls
        values[f"{role}_hosts"] = [str(urlsplit(url).hostname) for url in urls]
        values[f"{role}_ports"] = [str(urlsplit(url).port) for url in urls]
    if any("{checkout}" in word for word in case.proxy):
        values["checkout"] = [str(_checkout(starter.engine.python))]
    tree = starter.run_python(case, fill_in(case.proxy, values), _beside(site, "p"), folder / "proxy")
    return ServerProcess(tree, hang_up=lambda: None), f"http://{host}:{port}"


def start_relay(
    starter: Starter,
    case: Case,
    site: LaunchContext,
    sides: list[Side],
    proxy: tuple[ServerProcess, str] | None,
    folder: Path,
) -> Pair:
    """Start the relay, and return the pair, which may not be ready yet."""
    process, url = proxy or (None, None)
    config: dict[str, object] = {"port": site.port, "proxy": url}
    for role in ROLES:
        config[role] = [rank for side in sides if side.role == role for rank in side.ranks()]
    tree = starter.run_python(
        case, ["-m", "npu_matrix_engine.relay", json.dumps(config)], site.scratch, folder
    )
    return Pair(case, starter.engine, site, tree, starter.stall, sides, process)


def _beside(site: LaunchContext, suffix: str) -> Path:
    """Return another scratch folder. Each supervisor makes and removes its own."""
    return site.scratch.with_name(f"{site.scratch.name}-{suffix}")


def _checkout(python: Path) -> Path:
    package = find_packages(python, "vllm_ascend").get("vllm_ascend")
    if package is None:
        raise HarnessError(
            f"`proxy` names {{checkout}}, but {python} has no vllm_ascend. Give the script's path."
        )
    return package.resolve().parent  # the emulator links to the package
