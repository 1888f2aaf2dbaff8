"""Builds of vLLM: which release each is, how it is launched, and which settings it reads."""
