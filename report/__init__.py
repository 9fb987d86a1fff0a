"""Presents results as terminal output, an HTML report and a JSON summary."""
