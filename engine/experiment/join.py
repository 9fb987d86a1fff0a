"""The `[join]` section of an experiment file, which applies only to live traffic."""

from bidreplay.engine.core.config import BaseConfig
from bidreplay.engine.core.time_settings import Duration, parse_duration_us
from bidreplay.engine.experiment.sections import LogConfig


class JoinConfig(BaseConfig):
    win_timeout: Duration = "60s"
    """How long a request waits for its win or loss notice, and an auction for its other bids."""
    click_timeout: Duration = "1h"
    conversion_timeout: Duration | None = None
    """None means `log.conversion_window`."""

    def get_timeout_ms(self, notice_type: str, log: LogConfig) -> int:
        """Return the longest time between the arrivals of a request and of a notice that is joined to it."""
        timeouts = {"clicks": self.click_timeout, "conversions": self.conversion_timeout or log.conversion_window}
        return parse_duration_us(timeouts.get(notice_type, self.win_timeout)) // 1000
