"""The inputs and the stored state of `Decider`."""
