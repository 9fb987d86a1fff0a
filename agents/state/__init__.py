"""Step state and its snapshots on the state topic."""
