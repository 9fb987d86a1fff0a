"""Keras architectures, their training loop and their optimized forward passes. Every module imports Keras."""
