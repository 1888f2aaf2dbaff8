"""Finds mistakes in the files that a run reads, with no NPU and no server."""
