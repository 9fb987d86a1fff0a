"""The score, settle and aggregate steps, and the stream operators that feed them."""
