"""Kafka clients, topic names and the wire format."""
