from helpers import write_file

from bidreplay import replay

EXPERIMENT = '[bidders.b]\npolicy = "linear"\nvalue_per_click = 1\nbudget = 20\n'


def get_events_topic(experiment_text):
    return replay.topics(write_file("experiment.toml", experiment_text))["events"]


def test_topic_name_ignores_comments_in_experiment():
    assert get_events_topic(EXPERIMENT) == get_events_topic("# A comment.\n" + EXPERIMENT)


def test_topic_name_changes_with_policy_settings():
    assert get_events_topic(EXPERIMENT) != get_events_topic(EXPERIMENT.replace("budget = 20", "budget = 21"))
