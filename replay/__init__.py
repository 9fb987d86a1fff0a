"""The Python API: one function for each command that runs in the calling process.

Each function is imported on first use, so that importing `bidreplay.replay.defaults` loads no numerical library.
"""

import importlib
from typing import TYPE_CHECKING

from bidreplay.engine.errors import InputError, ReplayFailedError, StepRefusedError

__all__ = [
    "Decider",
    "Decision",
    "InputError",
    "ReplayFailedError",
    "StepRefusedError",
    "analyze",
    "compare_runs",
    "demo",
    "export",
    "inspect",
    "open_run",
    "optimize",
    "predict",
    "publish",
    "remove_topics",
    "report",
    "run",
    "synth",
    "topics",
    "train",
    "watch",
]

_MODULE_NAMES = {
    "Decider": "decider",
    "Decision": "decider",
    "compare_runs": "results",
    "open_run": "results",
    "remove_topics": "topics",
}
"""The module in `commands` of each name that is not in the module of its own name."""

if TYPE_CHECKING:
    from bidreplay.replay.commands.analyze import analyze
    from bidreplay.replay.commands.decider import Decider, Decision
    from bidreplay.replay.commands.demo import demo
    from bidreplay.replay.commands.export import export
    from bidreplay.replay.commands.inspect import inspect
    from bidreplay.replay.commands.optimize import optimize
    from bidreplay.replay.commands.predict import predict
    from bidreplay.replay.commands.publish import publish
    from bidreplay.replay.commands.report import report
    from bidreplay.replay.commands.results import compare_runs, open_run
    from bidreplay.replay.commands.run import run
    from bidreplay.replay.commands.synth import synth
    from bidreplay.replay.commands.topics import remove_topics, topics
    from bidreplay.replay.commands.train import train
    from bidreplay.replay.commands.watch import watch
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module_name = _MODULE_NAMES.get(name, name)
        return getattr(importlib.import_module(f"{__name__}.commands.{module_name}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
