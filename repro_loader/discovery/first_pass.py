"""What a test got from its loader, so that a copy can show that it is the same loader."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from repro_loader.history.values.digest import combine, describe
from repro_loader.patching import Patches

if TYPE_CHECKING:
    from repro_loader.recording.torch_private import Around

States = dict[str, Any]

_BATCHES = 32


def global_states() -> States:
    # It imports torch, which the suite must be first to do.
    from repro_loader.recording.randomness import generator_kinds

    return {name: generator_kinds.save(each) for name, each in generator_kinds.global_generators().items()}


def restore(states: States) -> None:
    from repro_loader.recording.randomness import generator_kinds

    for name, generator in generator_kinds.global_generators().items():
        generator_kinds.restore(generator, states[name])


@dataclass
class FirstPass:
    """The test may draw between batches, so the global generators are kept for each step."""

    states: list[States] = field(default_factory=list)  # at `__iter__`, as the pass begins, and before each `next`
    outcomes: list[str] = field(default_factory=list)  # a batch's digest, or the name of an exception

    def record(self) -> Around:
        def around(advance: Callable[[], Any]) -> Any:
            __tracebackhide__ = True
            if len(self.outcomes) >= _BATCHES or states is not self.states:  # A later pass has taken its place.
                return advance()
            states.append(global_states())
            return _noting(advance, self.outcomes)

        (states := self.states).append(global_states())
        return around

    def repeat(self, outermost: Any, loader: Any) -> None:
        """Iterate a copy as the test did, and raise if its loader gives anything else."""
        got: list[str] = []

        def around(advance: Callable[[], Any]) -> Any:
            if len(got) < len(self.outcomes):
                restore(self.states[2 + len(got)])
            return _noting(advance, got)

        def begin() -> Around:
            restore(self.states[1])
            return around

        error = None
        with Passes() as passes:
            passes.expect(loader, begin)
            restore(self.states[0])
            try:
                for _ in outermost:
                    if len(got) >= len(self.outcomes):
                        break
            except Exception as raised:  # The test may have met the same one.
                error = raised
        for number, outcome in enumerate(self.outcomes):
            if got[number : number + 1] != [outcome]:
                raise error or AssertionError(f"batch {number} differs")


def _noting(advance: Callable[[], Any], outcomes: list[str]) -> Any:
    __tracebackhide__ = True
    try:
        batch = advance()
    except Exception as error:
        outcomes.append(type(error).__name__)
        raise
    outcomes.append("a batch that cannot be digested")
    with warnings.catch_warnings(), suppress(Exception):
        warnings.simplefilter("ignore")  # The test may be counting them.
        outcomes[-1] = combine(describe(batch).fields)
    return batch


class Passes(Patches):
    """Follows the next pass of chosen loaders, and leaves their iterators what they are."""

    def __init__(self) -> None:
        super().__init__()
        self._expected: dict[int, Callable[[], Around]] = {}
        self._is_hooked = False

    def expect(self, loader: Any, begin: Callable[[], Around]) -> None:
        from repro_loader.recording.torch_private import hook_early_pass, hook_passes

        if not self._is_hooked:
            self._is_hooked = True
            with suppress(AttributeError):  # Such a torch leaves the checks unmade too.
                hook_passes(self, self._begin)
        self._expected[id(loader)] = begin
        hook_early_pass(self, loader, self._begin)

    def record(self, loader: Any, first_pass: FirstPass) -> None:
        """Call this as the loader's `__iter__` is. Only a pass that gave something counts as the first."""
        if not first_pass.outcomes and id(loader) not in self._expected:
            first_pass.states = [global_states()]
            self.expect(loader, first_pass.record)

    def forget(self) -> None:
        self._expected.clear()

    def _begin(self, loader: Any) -> Around | None:
        begin = self._expected.pop(id(loader), None)
        return begin() if begin else None
