"""Fill in the settings of Mooncake's connectors, which carry KV between Ascend prefillers and decoders."""

from typing import Any

from harness.engines.launch import KV_ROLES, PairPart
from harness.engines.rules import Exclusion, Kind
from harness.errors import InputError
from harness.matrix.case import Case
from harness.matrix.parallel import TRANSFER, Parallel
from harness.matrix.settings import merge

DEFAULT_CONNECTOR = "MooncakeConnectorV1"  # the one that every release has
_EXTRA = "kv_connector_extra_config"

# In these the decoder pulls whole shares of the prefiller's TP ranks. See tests/contract.
_PULL_FROM_WIDER = ("MooncakeConnectorV1", "MooncakeHybridConnector")
_CALLS_THE_PROXY = "MooncakeLayerwiseConnector"


def transfer_config(case: Case, part: PairPart) -> dict[str, Any]:
    """Return the role's --kv-transfer-config: what the matrix wrote, with ports and both layouts added."""
    config = {"kv_connector": DEFAULT_CONNECTOR, **case.serve.get(TRANSFER, {})}
    if _CALLS_THE_PROXY in _connector_names(config) and not case.pair.proxy:
        layer = next(layer for layer in reversed(case.layers) if TRANSFER in layer.settings.serve)
        cause = (
            f"{_CALLS_THE_PROXY} needs a proxy that the decoder can call back. Name vllm-ascend's "
            "load_balance_proxy_layerwise_server_example.py under `proxy:`."
        )
        raise InputError(layer.place("serve", TRANSFER), cause, TRANSFER)
    return _filled(config, case, part)


def connector_takes_layout(parallel: Parallel, config: dict[str, Any] | None) -> Exclusion | None:
    """Return why the connector would refuse this pair at its start, if it would."""
    for name in _connector_names(config or {}):
        if parallel.prefill and name in _PULL_FROM_WIDER:
            if parallel.prefill.tp < parallel.tp:
                return Exclusion(
                    Kind.UNSUPPORTED, f"{name} needs a prefiller's TP to be at least a decoder's"
                )
            if parallel.pp > 1:
                return Exclusion(Kind.UNSUPPORTED, f"{name} takes no PP on a decoder")
    return None


def _connector_names(config: dict[str, Any]) -> list[str]:
    """Return the connector that a --kv-transfer-config names, and those inside a MultiConnector."""
    names = [str(config.get("kv_connector", DEFAULT_CONNECTOR))]
    for inner in _inner_connectors(config):
        names += _connector_names(inner)
    return names


def _inner_connectors(config: dict[str, Any]) -> list[dict[str, Any]]:
    return list(config.get(_EXTRA, {}).get("connectors", []))


def _filled(config: dict[str, Any], case: Case, part: PairPart) -> dict[str, Any]:
    config = {"kv_role": KV_ROLES[case.role], **config}
    if inner := _inner_connectors(config):
        return merge(config, {_EXTRA: {"connectors": [_filled(each, case, part) for each in inner]}})
    if "Store" in str(config.get("kv_connector")):  # a pool of KV beside the transfer, with no ports of ours
        return config
    return merge(config, {"kv_port": part.kv_port, _EXTRA: _layouts(case)})


def _layouts(case: Case) -> dict[str, dict[str, Any]]:
    """Return both roles' sizes, from which a decoder's worker works out which workers hold its KV."""
    layouts: dict[str, dict[str, Any]] = {}
    for role, side in case.pair.roles.items():
        layouts[role] = {"dp_size": side.parallel.dp, "tp_size": side.parallel.tp}
        if side.parallel.pp > 1:
            layouts[role]["pp_size"] = side.parallel.pp
            if partition := side.env.get("VLLM_PP_LAYER_PARTITION"):
                layouts[role]["pp_layer_partition"] = partition
    return layouts
