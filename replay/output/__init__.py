"""Atomic output paths and the run directory."""
