"""Loading must not change stored or delivered data, nor read through a handle that other workers share."""

from __future__ import annotations

from repro_loader.checks.compare import side_by_side
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Fact, Statements, status
from repro_loader.trace.events import Batch, HandleUse, Overwritten, Reread


def judge(evidence: Evidence) -> Statements:
    rereads = list(evidence.events(Reread, evidence.traces))
    for trace, reread in rereads:
        if reread.changed:
            message = f"Loading changes {reread.changed}, so the next read of the same data differs."
            heading = f"field {reread.field!r}" if reread.field else "one sample"
            witness = side_by_side(
                f"{heading}, read twice with the same randomness", [reread.first, reread.second], ["first", "second"]
            )
            yield Fact("mutated-source", message, [trace], witness)
    yield status("mutated-source", rereads, "no dataset could be read twice")

    for trace, change in evidence.events(Overwritten):
        when = "before its batch is collated" if change.what == "sample" else "after it was delivered"
        heading = f"{f'field {change.field!r} of ' if change.field else ''}a {change.what} in {change.who}"
        witness = side_by_side(heading, [change.before, change.after], ["at first", "later"])
        yield Fact("reused-buffer", f"A {change.what} is overwritten {when}.", [trace], witness)
    yield status("reused-buffer", any(evidence.events(Batch)), "no batch was delivered")

    forked = [trace for trace in evidence.traces if (trace.workers or 0) > 1 and trace.start == "fork"]
    for trace, use in evidence.events(HandleUse, forked):
        message = f"Workers all read through {use.path}, which was opened before they were forked."
        yield Fact("shared-handle", message, [trace], [f"{use.who} uses {use.description}, as inherited from its rank"])
    yield status("shared-handle", forked, "no run had several forked workers")
