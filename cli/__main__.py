"""The entry point of `python -m bidreplay.cli`."""

from bidreplay.cli import main

main()
