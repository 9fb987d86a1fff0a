"""Renders the results of `analyze` and `optimize`."""
