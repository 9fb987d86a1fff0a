"""Prints each floor policy's PICP whenever a window closes.

Usage: python consume_metrics.py HOST:PORT [TOPIC]
"""

import json
import sys

from kafka import KafkaConsumer

bootstrap_servers = sys.argv[1]
topic = sys.argv[2] if len(sys.argv) > 2 else "bidreplay.metrics"
for message in KafkaConsumer(topic, bootstrap_servers=bootstrap_servers, auto_offset_reset="earliest"):
    record = json.loads(message.value)
    if record["version"] != 1 or record["kind"] != "window":
        continue
    # While a late click can revise a window, its records have "final": false.
    if record["side"] == "floors" and record.get("final", True):
        print(record["run"], record["window"]["index"], record["policy"], record["figures"]["picp"], flush=True)
