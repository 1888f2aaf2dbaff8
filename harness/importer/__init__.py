"""Converts vllm-ascend's case files into matrices: read each file's cases, then write one matrix."""
