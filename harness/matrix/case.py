"""A matrix, the values of its axes, and a case: one combination of those values."""

import hashlib
import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from harness.documents import BOOLEANS, Document, KeyPath, fold
from harness.errors import Place, suggestion
from harness.matrix.benchmarks import Benchmark, merge_benchmarks
from harness.matrix.models import Model
from harness.matrix.parallel import DECODE, EXTERNAL_DP, PREFILL, Parallel
from harness.matrix.proxy import beside
from harness.matrix.settings import Limited, merge_all

Backend = Literal["ascend", "cpu"]
BACKENDS = get_args(Backend)

TIERS = ("pr", "nightly", "weekly")

# The built-in axes in the order of a case ID, and the value of each when a matrix leaves it out.
DEFAULTS: dict[str, Any] = {
    "model": None,
    "parallel": Parallel(),
    "graph": None,
    "sleep": 0,
    "nz": None,
    "launcher": "serve",
}

# The second half of keywords such as `deepseek_ep`.
FEATURES = ("ep", "tp", "dp", "pp", "sleep", "nz", "ge", "acl", "eager", "pd")


@dataclass(frozen=True, eq=False)
class Layer:
    """Settings, and where they were written."""

    settings: Limited
    document: Document
    keys: KeyPath
    role: str = ""  # set for the `prefill:` or `decode:` block of another layer

    @cached_property
    def with_roles(self) -> tuple["Layer", ...]:
        """Return this layer, then its `prefill:` and `decode:` blocks as layers."""
        layers = [self]
        for role, block in ((PREFILL, self.settings.prefill), (DECODE, self.settings.decode)):
            if block:
                layers.append(
                    Layer(Limited.model_construct(**dict(block)), self.document, (*self.keys, role), role)
                )
        return tuple(layers)

    def place(self, *keys: str | int) -> Place:
        """Return where a setting is written, as in ``place("env", "HCCL_BUFFSIZE")``."""
        return self.document.place(*self.keys, *keys)


@dataclass(frozen=True, eq=False)
class Value:
    """One value of an axis."""

    label: str | int  # as plans and results show it
    id_part: str  # its part of a case ID
    parsed: Any  # a Model, a Parallel, or the label
    layers: tuple[Layer, ...] = ()
    covered: bool = True  # False for a value that only an `include` names
    by_role: dict[str, Any] = field(default_factory=dict)  # each role's `parsed`, as for p_eager_d_acl

    def is_named(self, text: str) -> bool:
        """Return whether the text is this value's label, or its part of a case ID."""
        return fold(text) in (fold(str(self.label)), self.id_part)

    def layer_with(self, key: str) -> Layer:
        """Return the last layer that sets ``key``."""
        return next(layer for layer in reversed(self.layers) if key in layer.settings.model_fields_set)


@dataclass(frozen=True)
class Pattern:
    """An `exclude` or `include` entry: for each axis that it names, the values that match."""

    values: dict[str, tuple[Value, ...]]
    why: str
    place: Place


@dataclass(frozen=True, eq=False)
class Matrix:
    """One matrix file, read and checked, for the planner."""

    path: Path
    name: str
    backend: str
    axes: dict[str, tuple[Value, ...]]  # in the order of a case ID
    cover: dict[str, int]  # tier -> how many axes' values must meet
    excludes: tuple[Pattern, ...]
    includes: tuple[Pattern, ...]
    layer: Layer

    def layers(self) -> list[Layer]:
        """Return the matrix's own layer, and those of all its values."""
        layers = [self.layer]
        for values in self.axes.values():
            for value in values:
                layers += value.layers
        return [each for layer in layers for each in layer.with_roles]


@dataclass(frozen=True, eq=False)
class Case:
    """One value of each axis: a server to launch and check. A check gets it as the `case` fixture."""

    matrix: Matrix = field(repr=False)
    values: dict[str, Value] = field(repr=False)
    expect: Literal["pass", "refusal"] = "pass"
    role: str = ""  # set for one side of a pair: see `roles`

    def __repr__(self) -> str:
        return f"Case({self.id})"

    @cached_property
    def id(self) -> str:
        parts = [value.id_part for value in self.values.values()]
        if self.matrix.name:
            parts.append(self.matrix.name)
        if self.expect == "refusal":
            parts.append("refused")
        return "-".join(parts)

    @property
    def axes(self) -> dict[str, str | int]:
        return {axis: value.label for axis, value in self.values.items()}

    @property
    def model(self) -> Model:
        model: Model = self._parsed("model")
        return model

    @property
    def model_name(self) -> str:
        return str(self.values["model"].label)

    @property
    def parallel(self) -> Parallel:
        parallel: Parallel = self._parsed("parallel")
        return parallel

    @property
    def cards(self) -> int:
        return self.parallel.cards

    @cached_property
    def roles(self) -> dict[str, "Case"]:
        """Return a pair's prefiller and decoder, each with its own layout and settings. Else nothing.

        The pair's own `graph`, `nz`, `serve`, `additional_config` and `env` are the decoder's.
        """
        return {role: replace(self, role=role) for role in self.parallel.roles}

    @property
    def pair(self) -> "Case":
        """Return the case that this is one role of."""
        return replace(self, role="")

    @property
    def has_external_dp(self) -> bool:
        """Return whether each DP rank of this role is a server of its own."""
        return self.parallel.dp > 1 and bool(self.serve.get(EXTERNAL_DP))

    @property
    def proxy(self) -> list[str]:
        """Return the proxy that the matrix names for a pair, as arguments of Python. Empty if none."""
        for layer in reversed(self.layers):
            if self.roles and layer.settings.proxy is not None:
                return beside(layer.document.path, layer.settings.proxy)
        return []

    @property
    def graph(self) -> str | None:
        """Return the graph mode, or None to let the engine choose."""
        graph: str | None = self._parsed("graph")
        return graph

    @property
    def sleep(self) -> int:
        return int(self._parsed("sleep"))

    @property
    def nz(self) -> int | None:
        """Return the NZ mode, or None to let the engine choose. Sleep needs it off, so there it is 0."""
        nz: int | None = self._parsed("nz")
        return 0 if nz is None and self.sleep else nz

    @property
    def launcher(self) -> str:
        """Return `serve`, or `external` for torchrun ranks around the offline LLM."""
        return str(self._parsed("launcher"))

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """Return the layers of settings, lowest first: the matrix, the model, then each axis value."""
        written = (self.matrix.layer, *(layer for value in self.values.values() for layer in value.layers))
        roles = ("", self.role, *self.roles)
        return tuple(each for layer in written for each in layer.with_roles if each.role in roles)

    @property
    def _own_layers(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.role in ("", self.role or DECODE)]

    @cached_property
    def serve(self) -> dict[str, Any]:
        return merge_all(layer.settings.serve for layer in self._own_layers)

    @cached_property
    def additional_config(self) -> dict[str, Any]:
        return merge_all(layer.settings.additional_config for layer in self._own_layers)

    @cached_property
    def env(self) -> dict[str, str]:
        return merge_all(layer.settings.env for layer in self._own_layers)

    @cached_property
    def benchmarks(self) -> list[Benchmark]:
        return merge_benchmarks(layer.settings.benchmarks for layer in self.layers)

    @property
    def dtype(self) -> str:
        return effective_dtype(self.model, self.serve.get("dtype"))

    @property
    def features(self) -> dict[str, bool]:
        """Return whether the case has each of `FEATURES`."""
        if self.roles:
            prefill, decode = (role.features for role in self.roles.values())
            return {name: prefill[name] or decode[name] for name in FEATURES} | {"pd": True}
        graph = self.graph or ""
        return {
            "ep": self.parallel.ep,
            "tp": self.parallel.tp > 1,
            "dp": self.parallel.dp > 1,
            "pp": self.parallel.pp > 1,
            "sleep": bool(self.sleep),
            "nz": bool(self.nz),
            "ge": graph == "ge",
            "acl": graph.startswith("acl"),
            "eager": graph == "eager",
            "pd": False,
        }

    @property
    def keywords(self) -> list[str]:
        return [f"{self.model.family}_{feature}" for feature, present in self.features.items() if present]

    def _parsed(self, axis: str) -> Any:
        if axis not in self.values:
            return DEFAULTS[axis]
        value = self.values[axis]
        return value.by_role.get(self.role, value.parsed)


def effective_dtype(model: Model, option: str | None) -> str:
    """Return the model's dtype, unless a `dtype` under `serve` says otherwise."""
    aliases = {None: model.dtype, "auto": model.dtype, "half": "float16", "float": "float32"}
    return aliases.get(option, str(option))


GRAPHS = {
    "ascend": ("eager", "acl", "acl_decode", "acl_full", "acl_both", "ge"),
    "cpu": ("eager", "compile"),
}
LAUNCHERS = ("serve", "external")


def id_part(label: str) -> str:
    """Return the label as a case ID shows it: safe in a file name, a shell and a -k expression.

    pytest escapes all but ASCII in a test's name, so text in another script becomes a short hash.
    """
    text = unicodedata.normalize("NFKC", label).lower()
    text = re.sub(r"[^\x00-\x7f]+", _short_hash, text)
    return re.sub(r"[^a-z0-9]+", "_", text).strip("_")


def _short_hash(match: re.Match[str]) -> str:
    digest = hashlib.sha256(match[0].encode(errors="surrogatepass")).hexdigest()
    return f"_u{digest[:6]}_"


def read_label(axis: str, text: str, backend: str) -> Value:
    """Return the value that a label names, on any axis but `model`. Raises ValueError with the cause."""
    if axis == "parallel":
        parallel = Parallel.parse(text)
        return Value(str(parallel), str(parallel), parallel, by_role=parallel.roles)
    if axis in ("graph", "nz") and (halves := re.fullmatch(r"p_(.+?)_d_(.+)", id_part(text))):
        return _for_each_role(*(read_label(axis, half, backend) for half in halves.groups()))
    if axis in ("sleep", "nz"):
        level = _read_level(axis, text)
        return Value(level, f"{axis}{level}", level)
    if (axis, fold(text)) == ("graph", "default"):
        return Value("default", "default", None)
    if axis in ("graph", "launcher"):
        known = GRAPHS[backend] if axis == "graph" else LAUNCHERS
        if fold(text) not in known:
            raise ValueError(f"'{text}' is not a {axis} of the {backend} backend. {suggestion(text, known)}")
        return Value(fold(text), fold(text), fold(text))
    if not id_part(text):
        raise ValueError(f"'{text}' needs a letter or a digit to appear in a case ID.")
    return Value(text.lower(), id_part(text), text.lower())


def _for_each_role(prefill: Value, decode: Value) -> Value:
    """Return a value such as p_eager_d_acl_decode."""
    if prefill.by_role or decode.by_role:
        raise ValueError("give one value for the prefiller and one for the decoder, as in p_eager_d_acl.")
    if prefill.label == decode.label:
        return decode
    label = f"p_{prefill.id_part}_d_{decode.id_part}"
    return Value(label, label, decode.parsed, by_role={PREFILL: prefill.parsed, DECODE: decode.parsed})


def _read_level(axis: str, text: str) -> int:
    word = text.strip().lower().removeprefix(axis)
    if word in ("0", "1", "2"):
        return int(word)
    if BOOLEANS.get(word) is False:
        return 0
    raise ValueError(f"'{text}' does not say which {axis} level. Write 0 (off), 1 or 2.")
