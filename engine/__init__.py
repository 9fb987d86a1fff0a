"""Auction rules, policies, budgets and metrics. The engine performs no I/O."""
