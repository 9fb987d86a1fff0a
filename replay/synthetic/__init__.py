"""A synthetic market with known prices and click rates."""
