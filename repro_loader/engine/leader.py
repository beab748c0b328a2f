"""The leader of one run: it calls `setup`, forks the ranks of each leg and waits for them."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import signal
import socket
import sys
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from repro_loader.engine.carrying import Definitions
from repro_loader.engine.failures import failure_of
from repro_loader.engine.job import Job
from repro_loader.engine.legs import Leg, legs_of
from repro_loader.engine.modules import ModuleFiles
from repro_loader.engine.rank import Rank
from repro_loader.errors import UsageError
from repro_loader.probes import install
from repro_loader.probes.context import Context, emit, here
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace.events import Failure, Finished
from repro_loader.trace.files import OUTPUT


def lead(job: Job, scenario: Scenario, groups: dict[int, tuple[int, ...]], folder: Path) -> None:
    """`groups` gives the data-parallel group of each rank, for each rank count in the run."""
    _capture_output(folder / OUTPUT)
    _forget_exit_handlers()
    multiprocessing.set_start_method(scenario.start, force=True)  # `setup` must make locks of the right kind
    install.inherit("tempdir", str(folder))
    sys.meta_path.insert(0, files := ModuleFiles(job.module_files))
    install.inherit("repro_loader.modules", files)
    install.inherit("repro_loader.definitions", Definitions(job.cargo.definitions))
    install.install(Context(folder, scenario, job.ignore, job.sections))
    install.offer_stacks("the leader")
    try:
        shared = _set_up(job)
    except BaseException as error:
        emit(failure_of(error, "setup"))
        return
    if all(_run_leg(job, leg, groups[leg.scenario.ranks], shared) for leg in legs_of(scenario)):
        emit(Finished())
    _run_exit_handlers()


def _set_up(job: Job) -> Any:
    if "setup" not in job.roles:
        return None
    if not callable(setup := job.load("setup")):
        raise UsageError(f"setup: expected a function with no arguments, got a {type(setup).__name__}")
    return setup()


def _capture_output(path: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)


def _forget_exit_handlers() -> None:
    """What the parent registered is the parent's to clean up."""
    atexit._clear()
    finalize: Any = weakref.finalize
    finalize._registered_with_atexit = False
    for pending in list(finalize._registry):
        pending.atexit = False


def _run_exit_handlers() -> None:
    """A forked process would skip them."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _free_port() -> int:
    with socket.socket() as listener:
        here.muted = True  # our socket is no side effect of the pipeline
        listener.bind(("127.0.0.1", 0))
        here.muted = False
        return int(listener.getsockname()[1])


def _rank_main(rank: Rank, leader: Connection) -> NoReturn:
    _forget_exit_handlers()
    failure = rank.run()
    # A refusal counts only if every rank makes it, so the others must be heard too.
    leader.send(failure is None or failure.kind == "refusal")
    leader.recv()  # leaving early would break the connections of ranks that are still at work
    _run_exit_handlers()
    os._exit(0)


def _run_leg(job: Job, leg: Leg, groups: tuple[int, ...], shared: Any) -> bool:
    """Return whether every rank got through. The supervisor ends whatever is left."""
    fork, port = multiprocessing.get_context("fork"), _free_port()
    ranks = {}
    for number in range(leg.scenario.ranks):
        ours, theirs = fork.Pipe()
        process = fork.Process(target=_rank_main, args=(Rank(job, leg, number, groups, port, shared), theirs))
        process.start()
        ranks[ours] = (number, process)
    working = dict(ranks)
    while working:
        # Polled, because a dead rank's workers keep its pipes open.
        ready = wait(list(working), timeout=0.05)
        for connection in [each for each in working if each in ready]:
            with suppress(EOFError):
                if not connection.recv():
                    return False
                del working[connection]
        for number, process in working.values():
            if process.exitcode is not None:
                return _note_death(number, process.exitcode, "iterate")
    for connection in ranks:
        with suppress(OSError):
            connection.send(None)
    for number, process in ranks.values():
        _, status = os.waitpid(process.pid or 0, 0)
        if status:
            return _note_death(number, os.waitstatus_to_exitcode(status), "exit")
    return True


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"


def _note_death(number: int, code: int, phase: str) -> bool:
    here.rank = number
    emit(Failure(phase, f"the process {describe_exit(code)}", kind="died"))
    return False
