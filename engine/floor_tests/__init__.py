"""Analyzes randomized tests of floors, in which each request is in one arm and nothing is replayed."""
