"""Feature encoding and leakage detection."""
