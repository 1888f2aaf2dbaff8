"""Joins the launches of several hosts into one case, and a prefiller and a decoder into a pair."""

from dataclasses import replace
from typing import Any, NamedTuple

from harness.importer.cases import UNSTATED, CannotImport, ImportedCase, case_from_options
from harness.importer.sharing import shared_settings, without_empty, without_shared
from harness.matrix.case import read_label
from harness.matrix.parallel import DECODE, PREFILL, Parallel

_TRANSFER = "kv-transfer-config"
_EXTRA = "kv_connector_extra_config"
_USUAL_PROXY = "examples/disaggregated_prefill_v1/load_balance_proxy_server_example.py"
_RANKS = ("data-parallel-rank", "data-parallel-start-rank", "node-rank")


class HostLaunch(NamedTuple):
    """What one of upstream's nodes starts. With external DP, the first of its ranks."""

    node: int
    model: str
    options: dict[str, Any]
    env: dict[str, str]
    notes: list[str]

    @property
    def leads(self) -> bool:
        """Return whether a server starts here, rather than going on from another node."""
        return not self.options.get("headless") and not any(map(self.options.get, _RANKS))


def server_case(name: str, launches: list[HostLaunch]) -> ImportedCase:
    """Return the case of one server that spans these nodes."""
    for launch in launches[1:]:
        if not launch.options.get("headless"):
            raise CannotImport(
                f"node {launch.node} is a server of its own (no --headless), and a case has one server"
            )
    return _joined(name, launches)


def pair_case(
    name: str, prefill: list[HostLaunch], decode: list[HostLaunch], proxy: str = ""
) -> ImportedCase:
    """Return the case of these prefillers and decoders. ``proxy`` is the script that the file names."""
    if not prefill or not decode:
        raise CannotImport("disaggregated prefill needs a prefiller and a decoder")
    roles = {PREFILL: _role(name, prefill), DECODE: _role(name, decode)}
    first, second = roles.values()
    if first.model != second.model:
        raise CannotImport("its prefiller and its decoder have different models or quantizations")
    if first.axes.get("sleep") or second.axes.get("sleep"):
        raise CannotImport("sleep mode with disaggregated prefill is not supported")
    layouts = {role: Parallel.parse(str(case.axes["parallel"])) for role, case in roles.items()}
    copies = [max(1, sum(launch.leads for launch in launches)) for launches in (prefill, decode)]
    parallel = replace(layouts[DECODE], prefill=layouts[PREFILL], prefillers=copies[0], decoders=copies[1])
    axes: dict[str, str | int] = {"parallel": str(parallel)}
    for axis in ("graph", "nz"):
        if axis in first.axes or axis in second.axes:
            halves = [case.axes.get(axis, UNSTATED[axis]) for case in roles.values()]
            axes[axis] = read_label(axis, f"p_{halves[0]}_d_{halves[1]}", "ascend").label
    for case in roles.values():
        _remove_filled_in(case, layouts)
    shared = shared_settings([first.settings, second.settings])
    own = {role: without_empty(without_shared(case.settings, shared)) for role, case in roles.items()}
    settings = shared | without_empty(own)
    # The relay cannot stand in for a proxy that the decoder calls back, or hands requests back to.
    if "layerwise" in proxy or _recomputes(second.settings["additional_config"]):
        settings["proxy"] = ["{checkout}/" + (proxy or _USUAL_PROXY)]
    return ImportedCase(name, first.model, axes, settings, first.notes + second.notes)


def _recomputes(config: dict[str, Any]) -> bool:
    blocks = [config, config.get("scheduler_config")]
    return any(isinstance(block, dict) and block.get("recompute_scheduler_enable") for block in blocks)


def _role(name: str, launches: list[HostLaunch]) -> ImportedCase:
    plain = []
    for launch in launches:
        options = dict(launch.options)
        if options.pop("data-parallel-rank", None) is not None and options.get("data-parallel-size", 1) != 1:
            options["data-parallel-external-lb"] = True
        config = options.get(_TRANSFER)
        if not isinstance(config, dict):
            raise CannotImport(f"node {launch.node} has no --{_TRANSFER} that is a JSON object")
        options[_TRANSFER] = {k: v for k, v in config.items() if k not in ("kv_role", "kv_port", "engine_id")}
        plain.append(launch._replace(options=options))
    return _joined(name, plain, in_pair=True)


def _remove_filled_in(role: ImportedCase, layouts: dict[str, Parallel]) -> None:
    """Remove the sizes that the harness tells the connector, with a note where upstream's were wrong."""
    config = role.settings["serve"][_TRANSFER]
    extra = config.get(_EXTRA)
    if not isinstance(extra, dict):
        return
    for side, layout in layouts.items():
        sizes = extra.get(side)
        if not isinstance(sizes, dict):
            continue
        for key, size in (("dp_size", layout.dp), ("tp_size", layout.tp), ("pp_size", layout.pp)):
            if (written := sizes.pop(key, size)) != size:
                role.notes.append(f"the connector's {side}.{key} is {written}: it gets the launch's, {size}")
        if not sizes:
            del extra[side]
    if not extra:
        del config[_EXTRA]


def _joined(name: str, launches: list[HostLaunch], *, in_pair: bool = False) -> ImportedCase:
    """Return the first node's case, with a note on what the others set differently."""
    leader, *followers = (
        case_from_options(name, launch.model, launch.options, launch.env, in_pair=in_pair)
        for launch in launches
    )
    first = launches[0].node
    leader.notes += launches[0].notes
    for launch, follower in zip(launches[1:], followers, strict=True):
        if (follower.model, follower.axes) != (leader.model, leader.axes):
            raise CannotImport(
                f"node {launch.node} has another model, layout, graph mode or NZ mode than node {first}"
            )
        if different := ", ".join(_differences(leader, follower)):
            leader.notes.append(f"node {launch.node} differs in {different}: it takes node {first}'s")
    return leader


def _differences(leader: ImportedCase, follower: ImportedCase) -> list[str]:
    differing = []
    for section, ours in leader.settings.items():
        theirs = follower.settings[section]
        for key in sorted(ours | theirs):
            if ours.get(key) != theirs.get(key) and key != "api-server-count":
                differing.append(key)
    return differing
