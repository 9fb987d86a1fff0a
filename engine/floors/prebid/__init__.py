"""Prebid floors files: matching, replay, distillation and serialization."""
