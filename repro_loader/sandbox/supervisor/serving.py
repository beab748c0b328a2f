"""Start a supervisor, and serve the calls of the processes below it."""

from __future__ import annotations

import errno
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from repro_loader.history.events import WriteRefused
from repro_loader.sandbox import linux
from repro_loader.sandbox.model import Sandbox
from repro_loader.sandbox.refusals import record_refusal
from repro_loader.sandbox.supervisor import seccomp
from repro_loader.sandbox.supervisor.calls import ABSENT, HELD, AnsweredLater, Calls
from repro_loader.sandbox.supervisor.view import Refusal, View

_NAMES = {number: name for name, number in linux.NUMBERS.items()}


def go_on_under_a_supervisor(sandbox: Sandbox, on_end: Callable[[int], object]) -> None:
    """This returns in a child. The parent supervises it, since only an ancestor may always read a caller's memory.

    `on_end` gets the child's exit code. What the child leaves behind is still served, so that it can clean up.
    """
    ours, theirs = socket.socketpair()
    if child := os.fork():
        theirs.close()
        try:
            for listener in socket.recv_fds(ours, 1, 1)[1]:  # There is none if the system does not allow it.
                _Supervisor(sandbox, child).supervise(listener, on_end)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # Every held call fails from now on.
    listener = seccomp.hold_back(HELD, ABSENT)
    socket.send_fds(theirs, [b"."], [listener])
    os.close(listener)
    ours.close()
    theirs.close()
    _restart_calls_after_a_child_ends()


def _restart_calls_after_a_child_ends() -> None:
    """A signal fails a call that still waits to be heard, and nothing expects that of `stat`.

    torch handles SIGCHLD, so each worker that ends could do that to its rank.
    """
    original = signal.signal

    def handle(number: Any, handler: Any) -> Any:
        former = original(number, handler)
        if number == signal.SIGCHLD:
            signal.siginterrupt(number, False)
        return former

    signal.signal = handle  # type: ignore[assignment]


class _Supervisor:
    def __init__(self, sandbox: Sandbox, child: int) -> None:
        self._sandbox = sandbox
        self._calls = Calls(View(sandbox), self._note_read_only)
        self._noted: set[str] = set()
        self._child, self._child_descriptor = child, os.pidfd_open(child)

    def supervise(self, listener: int, on_end: Callable[[int], object]) -> None:
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
            signal.signal(number, signal.SIG_IGN)  # The run may signal its whole process group.
        seccomp.hasten(listener)
        waiting = select.poll()
        waiting.register(listener, select.POLLIN)
        waiting.register(self._child_descriptor, select.POLLIN)
        self._serve_calls(listener, waiting)
        waiting.unregister(self._child_descriptor)
        on_end(os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1]))
        self._serve_calls(listener, waiting)

    def _serve_calls(self, listener: int, waiting: select.poll) -> None:
        """Return when anything else happens."""
        while waiting.poll() == [(listener, select.POLLIN)]:
            with suppress(FileNotFoundError):  # The caller has been killed.
                self._serve(seccomp.HeldCall(listener))

    def _serve(self, call: seccomp.HeldCall) -> None:
        name = _NAMES[call.number]
        try:
            call.answer(self._calls.answer(call, name))
        except AnsweredLater:
            pass
        except Refusal as refusal:
            record_refusal(self._sandbox, WriteRefused(refusal.args[0], name, refusal.args[1]))
            # The run shows nothing any more, and might try again for ever.
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._child_descriptor, signal.SIGKILL)
            call.answer(-errno.EACCES)
        except OSError as failure:
            call.answer(-(failure.errno or errno.EIO))
        except (OverflowError, ValueError):
            call.answer(-errno.EFAULT)

    def _note_read_only(self, path: str, reason: str) -> None:
        if path not in self._noted:
            self._noted.add(path)
            record_refusal(self._sandbox, WriteRefused(path, "open", reason, may_only_read=True))
