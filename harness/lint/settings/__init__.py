"""Finds settings that an engine does not read. Each Engine calls it."""
