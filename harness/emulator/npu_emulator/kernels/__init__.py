"""CANN's kernels, in plain PyTorch. They compute in float32 and round once."""
