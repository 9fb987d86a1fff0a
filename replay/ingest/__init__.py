"""Converts files and JSON records to validated event batches."""
