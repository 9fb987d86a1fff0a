"""With --accept-gaps, a run that joins notices continues after records of its internal topics have expired."""

from kafka_helpers import collect_totals
from live_simulation import REQUESTS, LiveRun, Pipeline, select_latest_records

from bidreplay.agents.live.heartbeats import HeartbeatGenerator, TopicProbe

TABLES = {
    "join": {"win_timeout": "2s"},
    "bidders": {"b": {"policy": "linear", "value_per_click": 1, "budget": 100}},
}
START_MS = 1_800_000_000_000


class Source:
    """Publishes a request for each second, with its win and its click."""

    def __init__(self):
        self.pipeline = Pipeline(LiveRun(TABLES, ("wins", "clicks")))
        self.pipeline.now_ms = START_MS
        self._generators = {topic: HeartbeatGenerator(topic, "worker") for topic in (REQUESTS, "wins", "clicks")}
        self._offset = 0

    def advance_time(self, seconds, *, has_traffic):
        for _ in range(seconds):
            self.pipeline.now_ms = now_ms = self.pipeline.now_ms + 1000
            for topic, generator in self._generators.items():
                if has_traffic:
                    value = {"id": self._offset, "bid": 5, "pctr": 0.1}
                    self.pipeline.publish_records(topic, [(0, self._offset, now_ms, value)], now_ms)
                offsets = {0: self._offset + has_traffic}
                self.pipeline.publish_message(topic, generator.create_heartbeat(TopicProbe(now_ms, offsets), offsets))
            self._offset += has_traffic

    def finish_run(self):
        """Send two more requests, and return the last progress record and the bidder's totals."""
        self.advance_time(2, has_traffic=True)
        for _ in range(5):
            self.advance_time(2, has_traffic=False)
            self.pipeline.drain_steps()
        latest = select_latest_records(self.pipeline.metrics)
        return latest["progress"][0], collect_totals(latest["total"])["bidders"]["b"]


def test_join_step_counts_buffered_and_unread_requests_as_expired_after_gap():
    source = Source()
    source.advance_time(5, has_traffic=True)
    source.pipeline.drain_steps()
    settled_count = len(source.pipeline.decisions)
    source.advance_time(3, has_traffic=True)
    source.pipeline.steps[0].skip_records(len(source.pipeline.logs["unjoined"]))
    progress, totals = source.finish_run()
    assert 0 < settled_count < 5
    assert (progress["events"]["read"], progress["expired"]) == (settled_count + 2, 8 - settled_count)
    assert totals["impressions"] == totals["clicks"] == settled_count + 2
    assert progress["join"]["notices"]["wins"]["pending"] == 0


def test_aggregate_step_ignores_clicks_on_events_that_it_skipped():
    source = Source()
    *steps, aggregate_step = source.pipeline.steps
    source.advance_time(3, has_traffic=True)
    source.advance_time(4, has_traffic=False)
    source.pipeline.steps = steps[:2]
    source.pipeline.drain_steps()
    aggregate_step.skip_records(len(source.pipeline.logs["settled"]))
    source.pipeline.steps = [*steps, aggregate_step]
    _, totals = source.finish_run()
    assert (totals["impressions"], totals["clicks"]) == (2, 2)
