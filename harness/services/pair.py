"""The prefillers and decoders of a case behind their relay, as the one server that checks see."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import psutil

from harness.diagnose.triage import Cause
from harness.engines.engine import Engine
from harness.engines.evidence import Evidence, Limits
from harness.engines.launch import LaunchContext
from harness.engines.pair import PlacedServer
from harness.matrix.case import Case
from harness.matrix.parallel import DECODE, PREFILL
from harness.services.blame import Ending
from harness.services.errors import ServerFault
from harness.services.process import ServerProcess
from harness.services.server import Server
from harness.services.threads import in_threads
from harness.services.tree import ProcessTree
from harness.services.watchdog import LogTail
from harness.terminal import printable

_ROUTE_FIELD = "npu_matrix_route"  # see `npu_matrix_engine.relay`
_FIRST_TOKENS = 3  # enough for a decode step, which is what proves a graph


@dataclass(frozen=True)
class Side:
    """One running `vllm serve` of a pair."""

    placed: PlacedServer
    server: Server

    @property
    def role(self) -> str:
        return self.placed.case.role

    def ranks(self) -> list[dict[str, Any]]:
        """Return its DP ranks, as the relay is told of them."""
        if self.placed.dp_rank is not None:
            return [{"url": self.server.url, "dp_rank": self.placed.dp_rank, "pinned": False}]
        dp = self.placed.case.parallel.dp
        return [{"url": self.server.url, "dp_rank": rank, "pinned": dp > 1} for rank in range(dp)]


class _RelayProcess(ServerProcess):
    """Ends when any process behind it does, and then gives that one's cause."""

    def __init__(
        self, tree: ProcessTree, hang_up: Callable[[], None], sides: list[Side], proxy: ServerProcess | None
    ) -> None:
        super().__init__(tree, hang_up)
        self._sides = sides
        self._behind = {side.placed.name: side.server.process for side in sides}
        if proxy:
            self._behind["proxy"] = proxy
        self._ended: list[str] = []  # the first is the cause; the others may have only lost their peer
        for name in self._behind:
            threading.Thread(target=self._follow, args=(name,), daemon=True).start()

    def mark_ready(self) -> None:
        super().mark_ready()
        for process in self._behind.values():
            process.mark_ready()

    def processes(self) -> list[psutil.Process]:
        found = super().processes()
        for process in self._behind.values():
            found += process.processes()
        return found

    def find_cause(self, ending: Ending) -> Cause | None:
        for process in self._behind.values():
            cause = process.find_cause(replace(ending, reported=None))
            if cause and cause.line:
                return cause.model_copy(update={"remedy": f"That line is in {process.log}. {cause.remedy}"})
        return super().find_cause(ending)

    def save_stacks(self) -> list[str]:
        return [line for process in self._behind.values() for line in process.save_stacks()]

    def _follow(self, name: str) -> None:
        self._behind[name].tree.ended.wait()
        self._ended.append(name)
        self.fail(Ending(f"lost its {name}"))

    def _explain(self, ending: Ending) -> ServerFault:
        fault = self._fault_behind(ending) or super()._explain(ending)
        logs = [f"Log of {name}: {process.log}" for name, process in self._behind.items()]
        return ServerFault("\n".join([str(fault), *logs]), fault.cause)

    def _fault_behind(self, ending: Ending) -> ServerFault | None:
        """Return the fault of the first process that has ended, or whose engine is dead."""
        if self._ended:
            name = self._ended[0]
            fault = _named(name, self._behind[name].fail_as_ended())
            if fault.cause and fault.cause.text:
                return fault
            tail = LogTail(self._behind[name].log)  # such as a proxy's, whose errors no signature knows
            tail.read()
            return ServerFault(f"{fault}\nIts last line: {printable(tail.last_line[:300])}", fault.cause)
        for side in self._sides:
            process = side.server.process
            is_dead = self.served_from is not None and not ending.frozen and not side.server.is_healthy()
            if process.fault or is_dead:
                return _named(side.placed.name, process.fail(ending))
        return None


def _named(name: str, fault: ServerFault) -> ServerFault:
    """Return the fault with the server's name in it, and without its log, which is listed with the others."""
    lines = [line for line in str(fault).splitlines() if not line.startswith("Log: ")]
    message = "\n".join(lines).replace("The server", f"The {name} server", 1)
    cause = fault.cause and fault.cause.model_copy(update={"line": None})  # it is not in the case's own log
    return ServerFault(message, cause)


class Pair(Server):
    """Its URL and log are the relay's. Calls to workers reach those of every server."""

    def __init__(
        self,
        case: Case,
        engine: Engine,
        site: LaunchContext,
        relay: ProcessTree,
        stall: float,
        sides: list[Side],
        proxy: ServerProcess | None,
    ) -> None:
        self._sides = sides
        self._proxy = proxy
        super().__init__(case, engine, site, relay, stall)
        self._watcher.tails += [side.server.tail for side in sides]

    @property
    def parts(self) -> Mapping[str, Server]:
        return {side.placed.name: side.server for side in self._sides}

    @property
    def limits(self) -> Limits:
        """Return the prefiller's limits on prompts, and the decoder's on batches."""
        prefill, decode = (self._first(role).limits for role in (PREFILL, DECODE))
        shared = {
            "max_model_len": min(prefill.max_model_len, decode.max_model_len),
            "block_size": max(prefill.block_size, decode.block_size),
            "max_num_batched_tokens": prefill.max_num_batched_tokens,
            "prefix_caching": prefill.prefix_caching,
        }
        return decode.model_copy(update=shared)

    @property
    def routes(self) -> dict[str, dict[str, Any]]:
        """Return request options that together use every DP rank of both roles, each under a name."""
        prefill, decode = (self._rank_names(role) for role in (PREFILL, DECODE))
        count = max(len(prefill), len(decode))
        if self._proxy:  # it chooses, so only requests that are sent together reach different ranks
            return {f"through the proxy ({number + 1})": {} for number in range(count)}
        routes = {}
        for number in range(count):
            source, target = number % len(prefill), number % len(decode)
            routes[f"from {prefill[source]} to {decode[target]}"] = {_ROUTE_FIELD: [source, target]}
        return routes

    def gather(self, method: str, *args: str) -> list[dict[str, Any]]:
        """Call a method of every worker. Each result also gains "server", and the decoders' come first."""
        results = []
        for side in sorted(self._sides, key=lambda side: side.role != DECODE):
            try:
                results += side.server.gather(method, *args)
            except ServerFault:
                raise self.fail(Ending(f"lost its {side.placed.name}")) from None
        return results

    def read_evidence(self) -> list[Evidence]:
        workers = super().read_evidence()
        for name, server in self.parts.items():
            server.workers = [worker for worker in workers if worker.server == name]
        return workers

    def read_groups(self) -> list[tuple[str, Case, list[Evidence]]]:
        self.read_evidence()
        groups: dict[int, tuple[str, Case, list[Evidence]]] = {}
        for side in self._sides:
            name = side.placed.name.partition("-dp")[0] + " server"
            _, _, workers = groups.setdefault(side.placed.instance, (name, side.placed.case, []))
            workers += side.server.workers
        return list(groups.values())

    def stop(self) -> None:
        """Stop the relay, and then all servers at once: each may take its whole time of grace."""
        stops = [side.server.stop for side in self._sides]
        if self._proxy:
            stops.append(self._proxy.stop)
        try:
            super().stop()
        finally:
            with ThreadPoolExecutor(len(stops)) as pool:
                for stopping in [pool.submit(stop) for stop in stops]:
                    stopping.result()

    def _new_process(self, tree: ProcessTree, hang_up: Callable[[], None]) -> ServerProcess:
        return _RelayProcess(tree, hang_up, self._sides, self._proxy)

    def _send_first_requests(self) -> None:
        """Send one on each route, and one that each prefiller with graphs decodes by itself."""
        common = {"prompt": "Hi there", "max_tokens": _FIRST_TOKENS, "ignore_eos": True}
        requests = [{**common, **route} for route in self.routes.values()]
        if self.case.roles[PREFILL].graph != "eager":
            for number in range(len(self._rank_names(PREFILL))):
                requests.append({**common, "prompt_logprobs": 0, _ROUTE_FIELD: [number, 0]})
        in_threads(self._require_token, requests)

    def _last_words(self) -> str:
        for side in self._sides:
            if not side.server.is_healthy():
                return f"{side.placed.name}: {side.server.tail.last_line or 'importing the engine'}"
        return "waiting for the proxy" if self._proxy else super()._last_words()

    def _first(self, role: str) -> Server:
        if not self.workers:
            self.read_evidence()
        return next(side.server for side in self._sides if side.role == role)

    def _rank_names(self, role: str) -> list[str]:
        names = []
        for side in self._sides:
            for rank in side.ranks() if side.role == role else ():
                names.append(side.placed.name + (f"-dp{rank['dp_rank']}" if rank["pinned"] else ""))
        return names
