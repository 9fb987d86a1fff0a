"""Lists the steps that read the internal topics of a run."""

from bidreplay.agents.steps.base import Step
from bidreplay.agents.steps.join import JoinStep
from bidreplay.agents.steps.join_revisions import ClickStep, ConversionStep
from bidreplay.agents.steps.join_settle import JoinAggregateStep, JoinSettleStep
from bidreplay.agents.steps.live_settle import LiveSettleStep
from bidreplay.agents.steps.replay import AggregateStep, ScoreStep, SettleStep
from bidreplay.replay.transport.topics import TopicSet

STEP_NAMES = (ScoreStep.name, SettleStep.name, AggregateStep.name)
"""The values of `--only`."""


def list_step_types(topics: TopicSet, name: str) -> list[type[Step]]:
    """Return the steps that `--only name` runs besides the consumer of the source topics, which is part of "score"."""
    steps: tuple[list[type[Step]], ...]
    if topics.has_join:
        revision_steps = [step for step in (ClickStep, ConversionStep) if step.notice_type in topics.notice_topics]
        steps = [JoinStep], [JoinSettleStep], [*revision_steps, JoinAggregateStep]
    elif topics.is_live:
        steps = [], [LiveSettleStep], [AggregateStep]
    else:
        steps = [ScoreStep], [SettleStep], [AggregateStep]
    return steps[STEP_NAMES.index(name)]
