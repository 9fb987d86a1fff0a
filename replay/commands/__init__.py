"""One module for each function of the public API."""
