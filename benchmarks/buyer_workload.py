"""The workload of the join benchmarks: a generated buyer's day with side files, and a model of the day before."""

from harness import Workload

from bidreplay import replay

EXPERIMENT = """\
[window]
events = 10000
[join]
click_timeout = "{click_timeout}"
conversion_timeout = "{conversion_timeout}"
[bidders.paced]
policy = "paced"
budget = "1/2"
[bidders.linear]
policy = "linear"
budget = "1/2"
"""


def prepare_buyer_workload(directory, event_count, click_timeout, conversion_timeout):
    """Return a day of `event_count` requests. The model predicts prices, because most of them are hidden."""
    config = directory / "experiment.toml"
    config.write_text(EXPERIMENT.format(click_timeout=click_timeout, conversion_timeout=conversion_timeout))
    log_directory, model = directory / f"log-{event_count}", directory / f"model-{event_count}"
    if not log_directory.exists():
        replay.synth(log_directory, 2 * event_count, days=2, layout="buyer", seed=1)
    if not model.exists():
        replay.train(log_directory / "day-1.csv", config, out=model)
    return Workload(log_directory / "day-2.csv", config, model)
