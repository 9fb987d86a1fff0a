"""Default arguments that the Python API and the command line share. Importing this module loads no library."""

DEFAULT_PREFIX = "bidreplay"
"""The prefix of every topic and consumer group name."""
DEFAULT_STALL_TIMEOUT = 60.0
"""The seconds for which a Kafka replay may make no progress before it fails."""
