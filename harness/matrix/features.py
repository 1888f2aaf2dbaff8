"""Which features a case's settings switch on. docs/features.md says how each is checked."""

import json
from dataclasses import dataclass
from typing import Any

from harness.errors import InputError
from harness.matrix.case import DEFAULTS, Case, Layer

MODEL_FOLDER = "$MODEL"  # in a `serve` value, for a draft model or an adapter that is kept beside the weights

_NOT_SETTINGS = {"releases", "socs", "benchmarks", "proves"}
_OTHER_SPELLINGS = {"spec-method": "method", "spec-model": "model", "spec-tokens": "num_speculative_tokens"}


def in_model_folder(value: Any, folder: str) -> Any:
    """Return a setting, at any depth, with the model's folder in place of `MODEL_FOLDER`."""
    if isinstance(value, dict):
        return {key: in_model_folder(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [in_model_folder(item, folder) for item in value]
    if isinstance(value, str):
        return value.replace(f"{MODEL_FOLDER}/", f"{folder}/")
    return value


@dataclass(frozen=True)
class Features:
    """Reads a case's settings, as in ``when=lambda case: Features(case).adapters``."""

    case: Case

    @property
    def speculation(self) -> dict[str, Any]:
        """Return the speculative config, which is empty if the case does not speculate."""
        config = self._mapping("speculative-config")
        for option, key in _OTHER_SPELLINGS.items():
            if option in self.case.serve:
                config[key] = self.case.serve[option]
        return config

    @property
    def adapters(self) -> dict[str, str]:
        """Return the folder or hub id of each LoRA adapter, by the name under which it is served."""
        written = self.case.serve.get("lora-modules", [])
        adapters = {}
        for entry in written if isinstance(written, list) else [written]:
            try:
                name, source = _read_adapter(entry)
            except (KeyError, ValueError):
                layer = next(
                    one for one in reversed(self.case.layers) if "lora-modules" in one.settings.serve
                )
                cause = f"'{entry}' is not an adapter. Write NAME=PATH, or {{name: NAME, path: PATH}}."
                raise InputError(layer.place("serve", "lora-modules"), cause, "lora-modules") from None
            adapters[name] = source
        return adapters

    @property
    def reasoning(self) -> bool:
        in_config = self._mapping("structured-outputs-config").get("reasoning_parser")
        return bool(self.case.serve.get("reasoning-parser") or in_config)

    @property
    def tools(self) -> bool:
        serve = self.case.serve
        return bool(serve.get("tool-call-parser") and serve.get("enable-auto-tool-choice"))

    @property
    def images(self) -> int:
        """Return how many images the checks put into one prompt at most: 0, 1 or 2."""
        if not self.case.model.images or self.case.serve.get("language-model-only"):
            return 0
        limit = self._mapping("limit-mm-per-prompt").get("image", 2)
        if isinstance(limit, dict):
            limit = limit.get("count", 2)
        return min(int(limit), 2)

    @property
    def dcp(self) -> int:
        """Return the size of decode context parallelism."""
        serve = self.case.serve
        return int(serve.get("decode-context-parallel-size") or serve.get("dcp") or 1)

    @property
    def context_parallel(self) -> bool:
        cases = self.case.roles.values() or [self.case]
        return any(Features(case).dcp * case.parallel.pcp > 1 for case in cases)

    @property
    def rebalance_steps(self) -> int:
        """Return the engine steps after which EPLB has moved experts once, or 0 if it never does."""
        additional = self.case.additional_config
        ascend = {**additional, **additional.get("eplb_config", {})}  # nested from vllm-ascend 0.14
        # The defaults are those of EPLBConfig in vLLM, and of ascend_config.py in vllm-ascend.
        if self.case.serve.get("enable-eplb") and ascend.get("mode") != "static":
            return int(self._mapping("eplb-config").get("step_interval", 3000))
        if not ascend.get("dynamic_eplb"):
            return 0
        collecting = ascend.get(
            "expert_heat_collection_interval", ascend.get("num_iterations_eplb_update", 600)
        )
        planning = ascend.get("algorithm_execution_interval", ascend.get("num_wait_worker_iterations", 50))
        return int(collecting) + int(planning)

    @property
    def proving_layers(self) -> list[Layer]:
        """Return the layers of settings that have `proves:`."""
        return [layer for layer in self.case.layers if layer.settings.proves]

    @property
    def unproven(self) -> list[str]:
        """Return "axis=value" for each value of a user's own axis that has settings and no `proves:`."""
        names = []
        for axis, value in self.case.values.items():
            if axis in DEFAULTS or any(layer.settings.proves for layer in value.layers):
                continue
            if any(layer.settings.model_fields_set - _NOT_SETTINGS for layer in value.layers):
                names.append(f"{axis}={value.label}")
        return names

    def _mapping(self, option: str) -> dict[str, Any]:
        value = self.case.serve.get(option)
        return dict(value) if isinstance(value, dict) else {}


def _read_adapter(entry: object) -> tuple[str, str]:
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        entry = json.loads(entry)
    if isinstance(entry, dict):
        return str(entry["name"]), str(entry["path"])
    name, source = str(entry).split("=")
    return name, source
