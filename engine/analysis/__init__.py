"""Verdicts, confidence intervals and breakdowns, computed from metrics records."""
