"""Finds the cause of a failure: in an engine log, or by running simpler cases."""
