"""Downloading and generating the weights of a model."""
