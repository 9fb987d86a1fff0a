"""Mergeable accumulators for floor policies and bidders, and the metrics that are computed from them."""
