"""The `vllm` command, with quicker imports. Each process that vLLM spawns imports this module first."""

import runpy

from npu_matrix_engine.plugin import defer_garbage_collection

defer_garbage_collection()

if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")
