"""The settings of a matrix, a model or an axis value: how they merge, and where they apply."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, get_args

from packaging.specifiers import InvalidSpecifier, Specifier, SpecifierSet
from packaging.version import Version
from pydantic import BeforeValidator, Field

from harness.documents import KeyPath, Lowered, OneOrMany, Scalar, Schema, Unquoted, fold, key_error, typed
from harness.matrix.benchmarks import Benchmarks
from harness.matrix.proofs import Proofs
from harness.matrix.proxy import ProxyCommand

_BY_PARALLEL = "the `parallel` axis"
_BY_GRAPH = "the `graph` axis"
_SERVER_OPTIONS = ("host", "port", "uds", "api-key", "config", "served-model-name", "worker-extension-cls")
_BY_HARNESS = "the harness"
PLACEMENT_OPTIONS = (
    *("nnodes", "node-rank", "master-addr", "master-port", "headless"),
    *(f"data-parallel-{part}" for part in ("size-local", "start-rank", "rank", "address", "rpc-port")),
)

# What may not be set by hand, and who sets it. Setting it would make a case's ID a lie.
OWNED: dict[KeyPath, str] = {
    **{("serve", f"{kind}-parallel-size"): _BY_PARALLEL for kind in ("tensor", "pipeline", "data")},
    **{("serve", alias): _BY_PARALLEL for alias in ("tp", "pp", "dp", "ep", "enable-expert-parallel")},
    **{("serve", name): _BY_PARALLEL for name in ("pcp", "prefill-context-parallel-size")},
    ("serve", "enforce-eager"): _BY_GRAPH,
    ("serve", "compilation-config", "cudagraph_mode"): _BY_GRAPH,
    ("additional_config", "torchair_graph_config", "enabled"): _BY_GRAPH,
    ("serve", "enable-sleep-mode"): "the `sleep` axis",
    ("additional_config", "weight_nz_mode"): "the `nz` axis",
    ("env", "VLLM_ASCEND_ENABLE_NZ"): "the `nz` axis",
    ("serve", "model"): "the `model` axis",
    ("serve", "additional-config"): "the `additional_config` block",
    ("serve", "hf-token"): "HF_TOKEN in the environment, which stays out of logs",
    **{("serve", option): _BY_HARNESS for option in (*_SERVER_OPTIONS, *PLACEMENT_OPTIONS)},
    **{("env", name): _BY_HARNESS for name in ("ASCEND_RT_VISIBLE_DEVICES", "VLLM_SERVER_DEV_MODE")},
}


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Return a deep merge in which ``over`` wins, and its nulls remove a setting."""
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
    """Return the options under one name each, from any spelling that `vllm serve` takes."""
    if not isinstance(written, dict):
        return written
    options: dict[str, Any] = {}
    for key, text in written.items():
        name, *nested = key.split(".")
        name = fold(name).replace("_", "-")
        value = _read_option_value(key, text)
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
        """Return the value at a path such as ("serve", "dtype"), or `UNSET`."""
        value: Any = {"serve": self.serve, "additional_config": self.additional_config, "env": self.env}
        for key in keys:
            if not isinstance(value, dict) or key not in value:
                return UNSET
            value = value[key]
        return value

    def owned_keys(self) -> Iterator[tuple[KeyPath, str]]:
        """Yield each setting here that may not be set by hand, and what sets it."""
        for keys, owner in OWNED.items():
            if self.lookup(keys) is not UNSET:
                yield keys, owner


UNSET = object()


def merge_all(sections: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the sections merged in order, so that the last wins."""
    merged: dict[str, Any] = {}
    for section in sections:
        if section:
            merged = merge(merged, section)
    return merged


Soc = Literal["a2", "a3", "a5", "310p"]
SOCS: tuple[str, ...] = get_args(Soc)


_BOUND = re.compile(r"(?P<operator>[<>=!~]*)\s*v?(?P<version>.*)", re.IGNORECASE | re.DOTALL)
_SERIES = re.compile(r"(\d+)\.(\d+)")
_OR = " or "


def _read_releases(written: Any) -> str:
    """Return the text that `in_range` takes: one or more version ranges, joined by `or`."""
    text = ",".join(map(str, written)) if isinstance(written, list) else str(written)
    ranges: list[str] = []
    for alternative in text.lower().split(_OR):
        try:
            bounds = [_read_bound(part) for part in alternative.split(",")]
        except InvalidSpecifier:
            raise ValueError(f"'{text}' is not a version range, such as \">=0.13,<0.20\".") from None
        operators = {bound.operator for bound in bounds}
        if operators == {"=="}:  # a list of releases
            ranges += map(str, bounds)
            continue
        together = ",".join(map(str, bounds))
        mixes_list_and_range = "==" in operators and operators != {"==", "!="}
        if mixes_list_and_range or not _can_match(together):
            raise ValueError(
                f"a comma means 'and', so '{alternative}' leaves out releases that it names. "
                'Join alternatives with `or`, as in "0.11.0 or >=0.18".'
            )
        ranges.append(together)
    return _OR.join(ranges)


def _read_bound(text: str) -> Specifier:
    """Return one comparison. A version of two numbers means its whole series, so 0.20 includes 0.20.2."""
    match = _BOUND.fullmatch(text.strip())
    assert match
    operator, version = match["operator"] or "==", match["version"]
    if series := _SERIES.fullmatch(version):
        following = f"{series[1]}.{int(series[2]) + 1}"
        if operator in ("==", "!="):
            version += ".*"
        elif operator == "<=":
            operator, version = "<", following
        elif operator == ">":
            operator, version = ">=", following
    if operator == "===":  # compares text, not versions
        raise InvalidSpecifier(text)
    return Specifier(operator + version)


def _can_match(releases: str) -> bool:
    """Return whether any version is in the range. If one is, so is one at or just above a bound."""
    candidates = ["0"]
    for bound in SpecifierSet(releases):
        version = Version(bound.version.removesuffix(".*"))
        major, minor, micro = version.major, version.minor, version.micro
        candidates += [
            str(version),
            version.base_version,
            f"{major}.{minor}.{micro + 1}",
            f"{major}.{minor + 1}",
        ]
        if version.pre:
            candidates.append(f"{version.base_version}{version.pre[0]}{version.pre[1] + 1}")
    return any(in_range(Version(candidate), releases) for candidate in candidates)


Releases = Annotated[
    str, BeforeValidator(_read_releases, json_schema_input_type=str | float | list[str | float])
]


def in_range(release: Version, releases: str) -> bool:
    """Return whether the release is in any of the ranges."""
    for alternative in releases.split(_OR):
        if all(_meets(release, bound) for bound in SpecifierSet(alternative)):
            return True
    return False


def _meets(release: Version, bound: Specifier) -> bool:
    # A candidate or a post release counts as its release, so 0.12.0rc1 is in ">=0.12", unless the bound
    # itself names one, as in ">=0.12.0rc2".
    if re.search("[a-z]", bound.version):
        return bound.contains(release, prereleases=True)
    return bound.contains(release.base_version, prereleases=True)


class Limited(Settings):
    """Settings, with the releases and chips that they are for."""

    proves: Proofs | None = Field(None, description="What the server must show for these settings to count.")
    releases: Releases | None = Field(None, description='Releases of vllm-ascend: a list, or ">=0.13,<0.20".')
    socs: OneOrMany[Annotated[Soc, Lowered]] = []
    benchmarks: Benchmarks | None = Field(None, description="An empty list removes those of lower layers.")
    prefill: Settings | None = Field(None, description="For the prefillers of a layout such as p_tp2_d_tp1.")
    decode: Settings | None = Field(None, description="For its decoders.")
    proxy: ProxyCommand | None = Field(None, description="A Python program in front of them, or `none`.")

    def rules_out(self, release: Version | None, soc: str | None) -> str | None:
        """Return why these settings are not for this release and chip, or None if they are."""
        if self.releases and release and not in_range(release, self.releases):
            return f"is for releases {self.releases}, not {release}"
        if self.socs and soc and soc not in self.socs:
            return f"is for {', '.join(self.socs)}, not {soc}"
        return None
