"""Renders the live page, which is a run's report below its health and the list of runs."""

import hashlib
import time
from dataclasses import dataclass
from typing import TypedDict

from markupsafe import Markup

from bidreplay.report.live.health import RunState, select_default_run
from bidreplay.report.live.overview import Overview, RunEntry
from bidreplay.report.live.run_registry import RunRegistry, TrackedRun
from bidreplay.report.web.render import build_run_context, load_environment

_ANNOUNCEMENT_SECONDS = 300
_MAX_RENDER_TIME_SHARE = 0.2
"""A report is rendered less often if it would take more of the time, because the consumer waits meanwhile."""


class PageUpdate(TypedDict):
    """The response to a poll of the page."""

    run_id: str | None
    """The run that the page shows from now on, or None while there is none."""
    time: float
    """The server's time, in Unix seconds."""
    title: str
    banner: str
    overview: str
    report_version: str
    report: str | None
    """None if the page already has this version."""


@dataclass(frozen=True)
class _RenderedReport:
    update_count: int
    expiry_seconds: float
    html: str


class LivePage:
    """Renders the runs of `registry`. All clients share one rendering of each report."""

    def __init__(self, registry: RunRegistry) -> None:
        self._registry = registry
        self._reports: dict[str, _RenderedReport] = {}

    def render_page(self, run_id: str | None) -> str:
        """Return the whole page for the run `run_id`, or for the default run."""
        update = self.render_update(run_id, None, None)
        fragments = {"banner": update["banner"], "overview": update["overview"], "report": update["report"]}
        template = load_environment().get_template("live.html")
        return template.render({name: Markup(html) for name, html in fragments.items()}, update=update)

    def render_update(self, run_id: str | None, report_version: str | None, open_time: float | None) -> PageUpdate:
        """Return the parts of the page.

        Args:
            run_id: The run that the page shows, or None to select one.
            report_version: The version of the report that the page has.
            open_time: The `time` of the page's first update, or None for now. Later runs are announced.
        """
        registry = self._registry
        with registry.lock:
            now = time.time()
            run_id = run_id or registry.only_run_id
            if run_id is None and not registry.is_loading:
                default_run = select_default_run(registry, list(registry.runs.values()), now)
                run_id = default_run.id if default_run else None
            overview = Overview.from_registry(registry, run_id, now)
            min_start_time = max(open_time or now, now - _ANNOUNCEMENT_SECONDS)
            context = {"overview": overview, "announced_entry": _select_announced_entry(overview, min_start_time)}
            environment = load_environment()
            report = self._render_report(overview.run) if overview.run and overview.has_results else ""
            version = hashlib.sha256(report.encode()).hexdigest()
            return PageUpdate(
                run_id=run_id,
                time=now,
                title=f"{overview.health.state.value}: {overview.run.name if overview.run else 'bidreplay'}",
                banner=environment.get_template("live_banner.html").render(context),
                overview=environment.get_template("live_overview.html").render(context),
                report_version=version,
                report=None if version == report_version else report,
            )

    def _render_report(self, run: TrackedRun) -> str:
        start_seconds = time.monotonic()
        report = self._reports.get(run.id)
        if report is not None:
            is_throttled = start_seconds < report.expiry_seconds and not run.metrics.is_finished
            if report.update_count == run.update_count or is_throttled:
                return report.html
        html = load_environment().get_template("run.html").render(build_run_context(run.metrics))
        expiry_seconds = start_seconds + (time.monotonic() - start_seconds) / _MAX_RENDER_TIME_SHARE
        self._reports = {run_id: entry for run_id, entry in self._reports.items() if run_id in self._registry.runs}
        self._reports[run.id] = _RenderedReport(run.update_count, expiry_seconds, html)
        return html


def _select_announced_entry(overview: Overview, min_start_time: float) -> RunEntry | None:
    """Return a run that started after `min_start_time`, or that is running while the page's run is not."""
    if overview.run is None:
        return None
    others = [entry for entry in overview.entries if entry.run is not overview.run]
    new_entries = [entry for entry in others if entry.run.start_time > min_start_time]
    if new_entries:
        return max(new_entries, key=lambda entry: entry.run.sequence_number)
    if overview.health.state.is_active:
        return None
    return next((entry for entry in others if entry.state is RunState.RUNNING), None)
