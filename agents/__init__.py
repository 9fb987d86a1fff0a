"""The streaming runtime: Kafka workers that run the score, settle and aggregate steps and recover from crashes."""

from bidreplay.agents.launcher import run
from bidreplay.agents.service import serve

__all__ = ["run", "serve"]
