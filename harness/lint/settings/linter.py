"""Compares the settings of a matrix with those that an engine reads."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import Finding
from harness.interpreter import find_packages
from harness.lint.settings.config_keys import ANY, ROOT, Keys
from harness.lint.settings.scan import Known, known_settings
from harness.matrix.case import Layer
from harness.matrix.settings import OWNED

# How alike two names must be, from 0 to 1, for one to be taken as a typo for the other.
_SIMILAR = 0.88
_RUST_FRONTEND = "VLLM_RS_"  # ships as a binary
_MISSPELT_PREFIX = re.compile(r"\W*(v+l+m+|vlml|lvlm|llm)", re.IGNORECASE)


@dataclass(frozen=True)
class DeadSetting(Finding):
    """A setting that the engine does not read, with what `lint --fix` needs to know of it."""

    keys: Keys
    replacement: Keys | None  # the name under which the engine does read it
    is_typo: bool  # close to a known name, and only its author can say whether that was meant


@dataclass(frozen=True)
class Linter:
    """Finds the settings that one engine does not read, and suggests what to write instead."""

    engine: str  # as messages name it
    known: Known
    synonyms: Sequence[Sequence[Keys]] = ()  # the names that one setting has had
    read_by: Mapping[Keys, str] = field(default_factory=dict)  # in other releases: which

    def lint(self, layers: Iterable[Layer]) -> dict[Layer, list[Finding]]:
        """Return the findings of each layer that has any."""
        found = {layer: [self._finding(layer, keys) for keys in self.dead(layer)] for layer in layers}
        return {layer: findings for layer, findings in found.items() if findings}

    def dead(self, layer: Layer) -> Iterator[Keys]:
        settings = layer.settings
        yield from (("env", name) for name in _set_in(settings.env) if self._is_dead_variable(name))
        yield from (("serve", name) for name in _set_in(settings.serve) if self._is_unknown_option(name))
        yield from self._dead_keys((ROOT,), settings.additional_config)

    def _is_dead_variable(self, name: str) -> bool:
        """Return whether nothing reads a variable. Those of CANN and HCCL pass: their source is closed."""
        keys = ("env", name)
        if keys in self.known or name.startswith(_RUST_FRONTEND):
            return False
        if name.upper().startswith("VLLM") or any(keys in names for names in self.synonyms):
            return True
        prefix = _MISSPELT_PREFIX.match(name)
        return prefix is not None and ("env", f"VLLM{_env_name(name[prefix.end() :])}") in self.known

    def _is_unknown_option(self, name: str) -> bool:
        options = self._names_in(("serve",))
        # argparse also takes the start of an option, if only one starts so.
        completions = [option for option in options if option.startswith(name)]
        return bool(options) and name.removeprefix("no-") not in options and len(completions) != 1

    def _dead_keys(self, block: Keys, written: dict[str, Any]) -> Iterator[Keys]:
        for name in _set_in(written):
            keys = (*block, name)
            if keys not in self.known:
                if (*block, ANY) not in self.known or self._closest_match(keys):
                    yield keys
            elif isinstance(written[name], dict) and self._names_in(keys):
                yield from self._dead_keys(keys, written[name])

    def _finding(self, layer: Layer, keys: Keys) -> Finding:
        problem = (
            f"has no option --{keys[1]}" if keys[0] == "serve" else f"does not read {display_name(keys)}"
        )
        meant = ("env", _env_name(keys[1])) if keys[0] == "env" else keys
        match = None
        if replacement := self._other_name(meant):
            advice = _use(replacement)
        elif replacement := self._other_level(keys):
            advice = f"It is read at another level. {_use(replacement)}"
        elif meant in self.read_by:
            advice = (
                f"Remove it, or keep it to the releases that do ({self.read_by[meant]}) with `releases:`."
            )
        elif match := self._closest_match(meant):
            advice = f"Did you mean {display_name(match)}?"
        else:
            advice = "Remove it."
        message = f"{self.engine} {problem}. {advice}"
        return DeadSetting(layer.place(*keys), ".".join(keys[1:]), message, keys, replacement, bool(match))

    def _other_name(self, keys: Keys) -> Keys | None:
        synonyms = [name for names in self.synonyms if keys in names for name in names]
        return next((name for name in (keys, *synonyms) if name in self.known), None)

    def _other_level(self, keys: Keys) -> Keys | None:
        if "_" not in keys[-1]:  # a name as common as `enabled` says nothing about where it belongs
            return None
        elsewhere = [other for other in self.known if other[0] == keys[0] and other[-1] == keys[-1]]
        return min(elsewhere, key=lambda other: (len(other), other), default=None)

    def _closest_match(self, keys: Keys) -> Keys | None:
        nearest = difflib.get_close_matches(keys[-1], self._names_in(keys[:-1]), n=1, cutoff=_SIMILAR)
        return (*keys[:-1], nearest[0]) if nearest else None

    def _names_in(self, block: Keys) -> list[str]:
        return [keys[-1] for keys in self.known if keys[:-1] == block]


def _set_in(section: Mapping[str, Any]) -> list[str]:
    return [name for name, value in section.items() if value is not None]  # a null only takes away


def _env_name(name: str) -> str:
    return re.sub(r"\W", "_", name.strip()).upper()


def display_name(keys: Keys) -> str:
    return {"env": keys[1], "serve": f"--{keys[1]}"}.get(keys[0], ".".join(keys))


def _use(keys: Keys) -> str:
    return (
        f"Use {OWNED[keys]}, which sets {display_name(keys)}."
        if keys in OWNED
        else f"Use {display_name(keys)}."
    )


def lint_vllm(layers: Sequence[Layer], python: Path) -> dict[Layer, list[Finding]]:
    """Return the findings against that interpreter's vLLM, or none if it has no vLLM."""
    package = find_packages(python, "vllm").get("vllm")
    return Linter("vLLM", known_settings(package)).lint(layers) if package else {}
