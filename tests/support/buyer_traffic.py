"""Seeded traffic of a buyer, with late, early, repeated and orphaned notices."""

import json
import random
from collections import Counter
from dataclasses import dataclass

from live_simulation import REQUESTS, Record

from bidreplay import replay

START_MS = 1_800_000_000_000
DURATION_MS = 12_000
TIMEOUTS_MS = {"wins": 3000, "losses": 3000, "clicks": 6000, "conversions": 9000}
JOIN_TABLE = {"win_timeout": "3s", "click_timeout": "6s", "conversion_timeout": "9s"}


@dataclass
class Traffic:
    """Source records by topic, and the counts of each notice type that follow from how they were generated."""

    records: dict[str, list[Record]]
    expected_counts: dict[str, Counter]


def generate_traffic(seed, *, has_user_keys, filtered_slot):
    """Generate requests on one partition, whose order decides the results, and notices on up to three."""
    rng = random.Random(seed)
    records = {topic: [] for topic in (REQUESTS, *TIMEOUTS_MS)}
    counts = {notice_type: Counter() for notice_type in TIMEOUTS_MS}
    partition_counts = {notice_type: rng.randint(1, 3) for notice_type in TIMEOUTS_MS}

    def add_notice(notice_type, request_ms, fields, status="matched", delays_ms=None):
        delay_ms = rng.choice(delays_ms or range(-1500, TIMEOUTS_MS[notice_type] - 1000))
        copy_delays_ms = [rng.randint(0, 900)] if rng.random() < 0.2 else []
        for extra_ms in (0, *copy_delays_ms):
            partition = rng.randrange(partition_counts[notice_type])
            value = fields | {"time": request_ms + max(delay_ms, 0)}
            records[notice_type].append(Record(request_ms + delay_ms + extra_ms, value, partition))
        counts[notice_type].update([status, *["repeated" if status == "matched" else status] * len(copy_delays_ms)])

    times_ms = [START_MS, *sorted(rng.sample(range(START_MS + 1, START_MS + DURATION_MS - 1), 118))]
    for index, time_ms in enumerate([*times_ms, START_MS + DURATION_MS - 1]):
        price, bid = rng.randint(5, 90), rng.choice([None, *range(20, 90, 10)])
        identity = {"id": f"r{index}"}
        user, slot = f"u{rng.randrange(12)}", rng.choice("abc")
        request = {"time": time_ms, "slot": slot, "user": user, "pctr": rng.randint(2, 20) / 100, "bid": bid}
        records[REQUESTS].append(Record(time_ms, identity | request))
        min_bid = {"min_bid_to_win": rng.choice([price, None])}
        if bid is not None and bid < price:
            add_notice("losses", time_ms, identity | min_bid)
        elif bid is not None:
            add_notice("wins", time_ms, identity | min_bid | {"price": bid})
            if rng.random() < 0.6:
                add_notice("clicks", time_ms, identity, "orphaned" if slot == filtered_slot else "matched")
                if rng.random() < 0.6 and slot != filtered_slot:
                    if has_user_keys:
                        add_notice("conversions", time_ms, {"user": user}, delays_ms=range(8000))
                    else:
                        add_notice("conversions", time_ms, identity)
        if rng.random() < 0.1:
            add_notice(rng.choice(list(TIMEOUTS_MS)), time_ms, {"id": f"x{index}", "user": "nobody"}, "orphaned")
    return Traffic(records, counts)


def replay_locally(records_by_topic, tables, directory):
    """Write the records as a log with side files into the new `directory`, and return the summary of its replay."""
    directory.mkdir()
    for topic, records in records_by_topic.items():
        name = "day.jsonl" if topic == REQUESTS else f"day.{topic}.jsonl"
        (directory / name).write_text("".join(f"{json.dumps(record.value)}\n" for record in records))
    return replay.run(directory / "day.jsonl", tables, out=directory / "run")
