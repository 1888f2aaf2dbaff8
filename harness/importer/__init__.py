"""Converts vllm-ascend's case files into matrices: read, split into cases, arrange, write."""
