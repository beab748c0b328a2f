"""Runs that did not end well: a crash, a hang, a pipeline that cannot be pickled, or a scenario that does not apply."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Fact, Note, Statements, status
from repro_loader.trace.events import Built, Devices, DeviceUse, Failure, Fetch, Hang, PickleTrial, SharedMemoryFull
from repro_loader.trace.trace import Trace
from repro_loader.wording import counted, listed

_DOING = {
    "setup": "in setup",
    "import": "while its module was imported",
    "build": "while it was built",
    "iterate": "while it was iterated",
    "save": "in state_dict",
    "restore": "in load_state_dict",
    "exit": "at exit",
}


def judge(evidence: Evidence) -> Statements:
    certain: dict[tuple[object, ...], Fact] = {}
    left_out: dict[str, list[str]] = {}
    for trace in evidence.traces:
        if (reason := why_inapplicable(evidence, trace)) is not None:
            shape = f"{counted(trace.scenario.ranks, 'rank')} and {counted(trace.scenario.workers, 'worker')}"
            shapes = left_out.setdefault(reason, [])
            shapes += [shape] * (shape not in shapes and not trace.scenario.resume)
        elif trace.of(Failure) and not _only_confirms(evidence, trace):
            for fact in _failure(evidence, trace):
                # Once a crash stands under either seeding, larger runs of its kind need no rerun to add nothing.
                kind = (fact.name, trace.scenario.start, bool(trace.scenario.workers))
                if kind in certain:
                    certain[kind].also.append(trace)
                    continue
                yield (fact := evidence.under_other_seeding(fact, partial(_fails_again, evidence, trace)))
                certain |= {} if fact.circumstance else {kind: fact}
        elif trace.of(Hang) and not trace.of(Failure):
            yield from _hang(evidence, trace)
    for reason, shapes in left_out.items():
        yield Note(f"Not run with {listed(shapes, 3)}: {reason}" if shapes else f"Not resumed: {reason}")
    trials = list(evidence.events(PickleTrial, evidence.traces))
    for trace, trial in trials:
        if trial.path:
            message = f"{trial.path} cannot be pickled, so workers cannot start under spawn or forkserver."
            yield Fact("unpicklable", message, [trace], [trial.error], trial.site)
    spawned = any(trace.start not in (None, "fork") for trace in evidence.completed)
    yield status("unpicklable", trials or spawned, "no dataset would be sent to a spawned worker")
    yield from (status(name, evidence.completed, "no scenario ran to its end") for name in ("crash", "hang"))


def _fails_again(evidence: Evidence, trace: Trace, twin: Trace) -> bool:
    """A crash that comes and goes is not cured by the seeding."""
    return evidence.ask(trace.scenario.but(attempt=1)) is None


def why_inapplicable(evidence: Evidence, trace: Trace) -> str | None:
    failures = trace.of(Failure)
    if not failures or trace.scenario.experiment not in (None, "scout"):
        return None
    first, scenario = failures[0], trace.scenario
    if first.kind in ("skip", "needs-workers"):
        return first.error
    if first.kind == "needs-cuda":
        return f"it needs CUDA ({first.error})"
    if scenario.delays and "DataLoader timed out" in first.error:
        return "an injected delay outlasted the loader's own timeout"
    if scenario.resume and trace.built.state != "library" and first.phase == "save" and _is_unsupported(first):
        return f"its state_dict is not usable ({first.error})"
    if scenario.resume and trace.built.state == "library":
        return f"a library's state could not be saved and restored ({first.error})"
    if any(event.simulated for event in trace.of(Devices)) and (trace.of(DeviceUse) or "cuda" in first.error.lower()):
        return f"it fails on simulated devices ({first.error})"
    counts = scenario.resume_on or (scenario.ranks, scenario.workers)
    unanimous = [failure.kind for failure in failures] == ["refusal"] * counts[0]
    passing = {
        (each.scenario.ranks, each.scenario.workers)
        for each in evidence.traces
        if each.of(Built) and not each.of(Failure)
    }
    if unanimous and passing and (bool(scenario.resume_on) or counts not in passing):
        return first.error
    return None


def _only_confirms(evidence: Evidence, trace: Trace) -> bool:
    first = evidence.tried(trace.scenario.but(attempt=0))
    return first is not None and first is not trace and bool(first.of(Failure))


def _is_unsupported(failure: Failure) -> bool:
    """Some wrappers have the method whether or not what they wrap has a state."""
    return failure.error.startswith("NotImplementedError") or (
        failure.error.startswith("AttributeError") and not failure.site
    )


def _failure(evidence: Evidence, trace: Trace) -> Iterator[Fact]:
    if trace.scenario.experiment not in (None, "scout"):
        return  # the experiment may be the cause
    failure = trace.of(Failure)[0]
    lines = failure.traceback.splitlines()
    # A worker that cannot unpickle its arguments dies before torch can report anything.
    stillborn = (
        trace.scenario.start != "fork"
        and not trace.of(Fetch)
        and re.search(r"pickle\.load\(from_parent\)", trace.output)
    )
    if failure.kind == "pickling" or stillborn:
        error = _last_printed_error(trace) if stillborn else []
        message = f"Workers cannot start under {trace.scenario.start}."
        yield Fact("unpicklable", message, [trace], error or [failure.error], failure.site)
        return
    if (not failure.site or trace.built.kind == "script") and trace.output.strip():
        lines += ["its output ends with:", *trace.output.strip().splitlines()[-6:]]
    who = "The pipeline" if failure.phase == "setup" or trace.scenario.ranks == 1 else f"Rank {failure.rank}"
    unknown = trace.built.kind == "script" or (failure.kind == "died" and failure.phase == "iterate")
    doing = "" if unknown else f" {_DOING[failure.phase]}"
    yield Fact("crash", f"{who} failed{doing}: {failure.error}", [trace], _hints(trace) + lines, failure.site)


def _last_printed_error(trace: Trace) -> list[str]:
    return [line for line in trace.output.splitlines() if re.match(r"[\w.]+(Error|Exception)", line)][-1:]


def _hints(trace: Trace) -> list[str]:
    hint = "/dev/shm is full, and workers send batches through it; in Docker, raise --shm-size"
    return [hint] if trace.of(SharedMemoryFull) else []


def _hang(evidence: Evidence, trace: Trace) -> Statements:
    if trace.scenario.experiment not in (None, "scout"):
        yield Note(
            f"The {trace.scenario.experiment} probe made the pipeline hang, so the remaining runs were left out."
        )
        return
    alike: dict[str, list[str]] = {}
    stacks = trace.of(Hang)[0].stacks
    for who, stack in stacks.items():
        if len(stacks) == 1 or not who.startswith("the leader"):  # once there are ranks, it only waits for them
            alike.setdefault(re.sub(r"(?m)^(Current t|T)hread .*\n", "", stack), []).append(who)
    witness = [line for stack, holders in alike.items() for line in (f"{', '.join(holders)}:", *stack.splitlines())]
    message = f"No process made progress for {evidence.options.timeout:g} s. Each stood here, innermost call first:"
    # A batch that a worker cannot send is only printed about, and its rank waits for ever.
    witness += [f"the last error that was printed: {line}" for line in _last_printed_error(trace)]
    yield Fact("hang", message, [trace], _hints(trace) + witness)
