"""vllm-ascend on Ascend NPUs."""
