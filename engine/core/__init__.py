"""Types and utilities that every other engine package builds on."""
