"""Finds settings that an engine does not read. The backends call it."""
