"""The engine's steps applied to Kafka records. They perform no I/O."""
