"""Auction rules: price intervals, clearing and budgets."""
