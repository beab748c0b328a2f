"""Notice a slow cache that every run builds again, since no run sees what another has written."""

from __future__ import annotations

import re
from collections.abc import Iterable

from repro_loader.checks.outcomes import Note, Statements
from repro_loader.history.events import Sandboxed
from repro_loader.history.trace import Trace

_SLOW_SECONDS = 1
_LOG = re.compile(r"\.(log|out|err|lock|ya?ml)$|tfevents|/(\w+_)?logs?(/|\.\w+$|$)", re.I)


def remarks_on_caches(traces: Iterable[Trace]) -> Statements:
    seconds: dict[str, list[float]] = {}
    for run in (run for trace in traces for run in trace.of(Sandboxed)):
        for path, written in run.written.items():
            if not _LOG.search(path):
                seconds.setdefault(path, []).append((written - run.began) / 1e9)
    # The fastest run counts, since a busy machine only ever adds time.
    repeated = [(min(times), path) for path, times in seconds.items() if len(times) > 1]
    if repeated and (slowest := max(repeated))[0] >= _SLOW_SECONDS:
        yield Note(
            f"Each run starts from the real files, and took over a second to write {slowest[1]} again. "
            "If that is a cache, build it once with a plain run, or let the runs keep it with --in-place."
        )
