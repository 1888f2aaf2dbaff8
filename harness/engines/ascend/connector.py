"""Fill in the settings of Mooncake's connectors, which carry KV between Ascend prefillers and decoders."""

from typing import Any

from harness.engines.launch import KV_ROLES, TRANSFER, PairPart
from harness.matrix.case import Case
from harness.matrix.settings import merge

DEFAULT_CONNECTOR = "MooncakeConnectorV1"  # the one that every release has
_EXTRA = "kv_connector_extra_config"


def transfer_config(case: Case, part: PairPart) -> dict[str, Any]:
    """Return the role's --kv-transfer-config: what the matrix wrote, with ports and both layouts added."""
    return _filled({"kv_connector": DEFAULT_CONNECTOR, **case.serve.get(TRANSFER, {})}, case, part)


def connector_names(config: dict[str, Any] | None) -> list[str]:
    """Return the connector that a --kv-transfer-config names, and those inside a MultiConnector."""
    config = config or {}
    names = [str(config.get("kv_connector", DEFAULT_CONNECTOR))]
    for inner in _inner_connectors(config):
        names += connector_names(inner)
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
