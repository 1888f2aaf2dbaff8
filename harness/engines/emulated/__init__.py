"""Real vLLM and vllm-ascend over the emulated device of `harness/emulator`."""
