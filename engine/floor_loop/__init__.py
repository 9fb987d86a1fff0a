"""Learns from randomized tests how revenue depends on floors, and plans the next test."""
