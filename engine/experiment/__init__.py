"""The experiment file, and the execution plan that is built from it."""
