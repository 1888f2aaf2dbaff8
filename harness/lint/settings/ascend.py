"""Lints against vllm-ascend and its vLLM: from their source if it is available, else from a snapshot."""

from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from harness.errors import Finding, HarnessError
from harness.lint.settings.config_keys import ROOT, Keys
from harness.lint.settings.linter import Linter
from harness.lint.settings.scan import Known, known_settings
from harness.lint.settings.snapshots import shipped
from harness.matrix.case import Layer

# Each line holds the names that one setting has had: variables in capitals, the rest `additional_config`
# keys. A key that only changed level needs no line. Sources: each release's vllm_ascend/envs.py,
# vllm_ascend/ascend_config.py and docs/source/user_guide/configuration/additional_config.md.
_SYNONYMS = """
    weight_nz_mode VLLM_ASCEND_ENABLE_NZ enable_weight_nz_layout
    enable_mlapo VLLM_ASCEND_ENABLE_MLAPO
    enable_fused_mc2 VLLM_ASCEND_ENABLE_FUSED_MC2
    scheduler_config.enable_balance_scheduling enable_balance_scheduling VLLM_ASCEND_BALANCE_SCHEDULING
    enable_transpose_kv_cache_by_block VLLM_ASCEND_FUSION_OP_TRANSPOSE_KV_CACHE_BY_BLOCK
    msmonitor_use_daemon MSMONITOR_USE_DAEMON
    enable_flashcomm1 VLLM_ASCEND_ENABLE_FLASHCOMM1 VLLM_ASCEND_ENABLE_FLASHCOMM
    enable_flashcomm2_parallel_size VLLM_ASCEND_FLASHCOMM2_PARALLEL_SIZE flashcomm2_parallel_size
    enable_matmul_allreduce VLLM_ASCEND_ENABLE_MATMUL_ALLREDUCE
    enable_context_parallel VLLM_ASCEND_ENABLE_CONTEXT_PARALLEL
    multistream_overlap_shared_expert enable_multistream_moe torchair_graph_config.enable_multistream_moe
    ascend_compilation_config.enable_npugraph_ex npugraph_ex_config.enable enable_npugraph_ex
    rl_config.sleep_mode_extra_cleanup enable_sleep_mode_extra_cleanup
    eplb_config.expert_heat_collection_interval num_iterations_eplb_update
    eplb_config.algorithm_execution_interval num_wait_worker_iterations
    eplb_config.num_redundant_experts init_redundancy_expert
"""


def lint_ascend(
    layers: Sequence[Layer], release: Version, plugin: Path | None, vllm: Path | None
) -> dict[Layer, list[Finding]]:
    """Return each layer's findings. ``plugin`` and ``vllm`` are the packages' folders, if available."""
    known = _plugin_settings(release, plugin) | _vllm_settings(release, vllm)
    synonyms = [[_keys(name) for name in line.split()] for line in _SYNONYMS.splitlines()]
    return Linter(f"vllm-ascend {release}", known, synonyms, shipped().read_by()).lint(layers)


def _plugin_settings(release: Version, folder: Path | None) -> Known:
    if folder:
        return known_settings(folder)
    if snapshot := shipped().nearest(release):
        return shipped().known("vllm_ascend", snapshot)
    raise HarnessError(
        f"There is no snapshot of the settings of vllm-ascend {release}. Give --release a checkout of it, "
        f"or one of: {', '.join(shipped().releases)}."
    )


def _vllm_settings(release: Version, folder: Path | None) -> Known:
    if folder:
        return known_settings(folder)
    return shipped().known("vllm", shipped().nearest(release) or shipped().releases[-1])


def _keys(name: str) -> Keys:
    return ("env", name) if name.isupper() else (ROOT, *name.split("."))
