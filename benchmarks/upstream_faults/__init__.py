"""Real faults of vllm-ascend, put back into its source and run on the emulated device."""
