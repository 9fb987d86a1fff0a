"""Runs trained predictors on batches of features."""
