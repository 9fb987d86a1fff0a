"""Reads and scores the records of a live topic."""
