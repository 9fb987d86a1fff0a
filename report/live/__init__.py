"""The health of runs, in the wording that the live page and the terminal output of `watch` share."""
