"""Checks of the features that a case's settings switch on. docs/features.md describes them."""
