"""The settings of a matrix, a model or an axis value: how they merge, and where they apply."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, get_args

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version
from pydantic import BeforeValidator, Field

from harness.documents import KeyPath, Lowered, OneOrMany, Scalar, Schema, Unquoted, fold, key_error, typed

_BY_PARALLEL = "the `parallel` axis"
_BY_GRAPH = "the `graph` axis"
_BY_HARNESS = "the harness"
PLACEMENT_OPTIONS = (
    *("nnodes", "node-rank", "master-addr", "master-port", "headless"),
    *(f"data-parallel-{part}" for part in ("size-local", "start-rank", "address", "rpc-port")),
)

# What may not be set by hand, and who sets it. Setting it would make a case's ID a lie.
OWNED: dict[KeyPath, str] = {
    **{("serve", f"{kind}-parallel-size"): _BY_PARALLEL for kind in ("tensor", "pipeline", "data")},
    **{("serve", alias): _BY_PARALLEL for alias in ("tp", "pp", "dp", "ep", "enable-expert-parallel")},
    ("serve", "enforce-eager"): _BY_GRAPH,
    ("serve", "compilation-config", "cudagraph_mode"): _BY_GRAPH,
    ("additional_config", "torchair_graph_config", "enabled"): _BY_GRAPH,
    ("serve", "enable-sleep-mode"): "the `sleep` axis",
    ("additional_config", "weight_nz_mode"): "the `nz` axis",
    ("env", "VLLM_ASCEND_ENABLE_NZ"): "the `nz` axis",
    ("serve", "model"): "the `model` axis",
    ("serve", "additional-config"): "the `additional_config` block",
    ("serve", "hf-token"): "HF_TOKEN in the environment, which stays out of logs",
    **{
        ("serve", option): _BY_HARNESS
        for option in (
            "host",
            "port",
            "uds",
            "api-key",
            "config",
            "served-model-name",
            "worker-extension-cls",
        )
    },
    **{("serve", option): _BY_HARNESS for option in PLACEMENT_OPTIONS},
    **{("env", name): _BY_HARNESS for name in ("ASCEND_RT_VISIBLE_DEVICES", "VLLM_SERVER_DEV_MODE")},
}


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """A deep merge in which ``over`` wins, and its nulls take a setting away."""
    merged = dict(base)
    for key, value in over.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            below = merged.get(key)
            merged[key] = merge(below if isinstance(below, dict) else {}, value)
        else:
            merged[key] = value
    return merged


def _read_options(written: Any) -> Any:
    """Options in any spelling that `vllm serve` takes, under the one name that merging needs."""
    if not isinstance(written, dict):
        return written
    options: dict[str, Any] = {}
    for key, text in written.items():
        name, *nested = key.split(".")
        name, value = fold(name).replace("_", "-"), _read_option_value(key, text)
        if name.startswith("no-") and isinstance(value, bool):
            name, value = name.removeprefix("no-"), not value
        if name in options and not (nested and isinstance(options[name], dict)):
            raise key_error(key, f"'{key}' repeats '{name}'. Keep one of them.")
        for part in reversed(nested):
            value = {part: value}
        options[name] = merge(options[name], value) if name in options else value
    return options


def _read_option_value(key: str, text: Any) -> Any:
    if not isinstance(text, str):
        return typed(text)
    if re.match(r'\s*\{\s*"', text):
        try:
            return json.loads(text)
        except ValueError as error:
            raise key_error(key, f"'{key}' is not valid JSON: {error}.") from None
    # A command line has no quotes, so "4096" and "true" mean what they do without them.
    return typed(Unquoted(text))


def _read_variables(written: Any) -> Any:
    if isinstance(written, dict):
        for name, value in written.items():
            if not name or re.search(r"[=\0]", name) or "\0" in str(value):
                raise key_error(name, f"'{name}' cannot be put in an environment.")
    return written


class Settings(Schema):
    """One layer as it is written. In any of the three, null takes away what a layer below set."""

    serve: Annotated[dict[str, Any], BeforeValidator(_read_options)] = {}
    additional_config: Annotated[dict[str, Any], BeforeValidator(typed)] = {}
    env: Annotated[dict[str, Scalar | None], BeforeValidator(_read_variables)] = {}

    def lookup(self, keys: KeyPath) -> Any:
        """The value at a path such as ("serve", "dtype"), or `UNSET`."""
        value: Any = {"serve": self.serve, "additional_config": self.additional_config, "env": self.env}
        for key in keys:
            if not isinstance(value, dict) or key not in value:
                return UNSET
            value = value[key]
        return value

    def owned_keys(self) -> Iterator[tuple[KeyPath, str]]:
        return ((keys, owner) for keys, owner in OWNED.items() if self.lookup(keys) is not UNSET)


UNSET = object()


def merge_all(sections: Iterable[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for section in sections:
        if section:
            merged = merge(merged, section)
    return merged


Soc = Literal["a2", "a3", "a5", "310p"]
SOCS: tuple[str, ...] = get_args(Soc)


def _read_range(written: Any) -> str:
    parts = written if isinstance(written, list) else str(written).split(",")
    text = ",".join(part if part[:1] in "<>=!~" else f"=={part}" for part in map(str.strip, map(str, parts)))
    try:
        return str(SpecifierSet(text))
    except InvalidSpecifier:
        raise ValueError(f"'{written}' is not a version range, such as \">=0.13,<0.20\".") from None


Releases = Annotated[str, BeforeValidator(_read_range)]


def in_range(release: Version, releases: str) -> bool:
    """A candidate or a post release counts as its release, so 0.12.0rc1 is in ">=0.12".

    A bound that names a candidate itself, as in ">=0.12.0rc2", is held to the letter.
    """
    return all(
        bound.contains(release if _is_exact(bound.version) else release.base_version, prereleases=True)
        for bound in SpecifierSet(releases)
    )


def _is_exact(bound: str) -> bool:
    return any(character.isalpha() for character in bound.removeprefix("v"))


class Limited(Settings):
    releases: Releases | None = Field(None, description='A range of vllm-ascend releases, as ">=0.13,<0.20".')
    socs: OneOrMany[Annotated[Soc, Lowered]] = []

    def rules_out(self, release: Version | None, soc: str | None) -> str | None:
        if self.releases and release and not in_range(release, self.releases):
            return f"is for releases {self.releases}, not {release}"
        if self.socs and soc and soc not in self.socs:
            return f"is for {', '.join(self.socs)}, not {soc}"
        return None
