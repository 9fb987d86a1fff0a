"""The names under which logs and notices commonly hold their time."""

COMMON_TIME_COLUMNS = (
    *("ts", "event_time", "event_timestamp", "event_ts", "timestamp_ms", "timestamp_utc", "time_ms", "time_utc"),
    *("datetime", "date_time", "created_at"),
)
"""Names other than `time` and `timestamp`, in order of preference."""
