"""Keep track of the random generators in this process and of their draws."""

from __future__ import annotations

import copy
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from repro_loader.history.events import Draw, GlobalReseeded
from repro_loader.recording.context import emit_once, here
from repro_loader.recording.randomness import generator_kinds as kinds
from repro_loader.recording.reach import reachable
from repro_loader.settings.perturbations import EVERY_GENERATOR, LATER_TWINS, Reseed

_MAX_WATCHED = 64
# Reading the states costs about 0.1 ms, so each reader does so for the start of an epoch only.
_LOOKS_PER_EPOCH = 160


@dataclass
class _Watched:
    generator: Any
    name: str
    global_name: str = ""
    fingerprint: str = ""
    torch_seed: int | None = None
    fresh: bool = False
    reseeded: bool = False
    # For a global generator that was seeded and may yet be restored: its name and fingerprint before that.
    replaced: tuple[str, str] | None = None
    clobbered_at: str = ""  # where loading seeded it in the rank
    first_state: str = ""  # its fingerprint when a script seeded it, before any data was read
    began_as: str = ""  # where twins are reseeded, its fingerprint when it was seeded or the epoch began
    settled_seed: int | None = None  # its torch seed when the trainer last had it

    def put_back(self) -> None:
        if self.replaced:
            self.name, self.fresh = self.replaced[0], False
        self.replaced, self.clobbered_at = None, ""

    def sync(self) -> None:
        self.fingerprint, self.torch_seed = kinds.fingerprint(self.generator), kinds.torch_seed(self.generator)


@dataclass
class Moment:
    generators: list[tuple[_Watched, _Watched, Any]]  # each with a copy of what was known of it, and its state
    draws: list[Draw]


class Watch:
    def __init__(self) -> None:
        self._globals = {
            id(generator): _Watched(generator, f"global {name}", name)
            for name, generator in kinds.global_generators().items()
        }
        self._others: dict[int, _Watched] = {}
        self._draws: list[Draw] = []
        self._looks_left = _LOOKS_PER_EPOCH
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    @property
    def active(self) -> bool:
        return self._looks_left > 0

    def _all(self) -> list[_Watched]:
        return [*self._globals.values(), *self._others.values()]

    def _find(self, generator: Any) -> _Watched | None:
        return self._globals.get(id(generator)) or self._others.get(id(generator))

    def discover(self, roots: Mapping[str, Any]) -> None:
        """Watch the generators within reach whose making was not seen, such as unpickled ones."""
        for path, value in reachable(roots):
            if (kind := kinds.kind_of(value)) and not self._find(value):
                self.seeded(value, f"{kind} in {path}")

    def before_seeding(self, generator: Any) -> None:
        with self._lock:
            if self.active and here.iterating and (watched := self._find(generator)):
                self._note_draw(watched)

    def seeded(self, generator: Any, name: str, trainer_site: str = "") -> None:
        """Note that a generator was made or seeded. `trainer_site` is set where loading did so in the rank."""
        with self._lock:
            watched = self._find(generator)
            if watched is None:
                if len(self._others) >= _MAX_WATCHED:
                    del self._others[next(iter(self._others))]
                watched = self._others[id(generator)] = _Watched(generator, name)
            if watched.global_name and self.active and not watched.clobbered_at:
                watched.replaced = watched.replaced or (watched.name, watched.fingerprint)
                watched.clobbered_at = trainer_site
            watched.name, watched.fresh, watched.reseeded = name, True, False
            if here.own_loop and not here.iterating:
                watched.first_state = kinds.fingerprint(generator)
            if here.iterating or _reseeds("build"):
                self._reseed_at_its_start(watched)
            if here.iterating and self.active:
                watched.sync()

    def seeds(self) -> dict[str, str]:
        """Return for each generator a text that is equal in two processes if they have seeded it alike."""
        with self._lock:
            seeds = {each.name: kinds.torch_seed(each.generator) for each in self._all()}
            return {
                each.name: each.first_state if seeds[each.name] is None else str(seeds[each.name])
                for each in self._all()
            }

    def states(self) -> dict[int, tuple[str, str]]:
        """Return each generator's name and fingerprint, by its id."""
        with self._lock:
            return {id(each.generator): (each.name, kinds.fingerprint(each.generator)) for each in self._all()}

    def restored(self, generator: Any) -> None:
        with self._lock:
            if here.iterating and (watched := self._find(generator)):
                watched.put_back()
                if self.active:
                    watched.sync()

    def hand_back(self) -> None:
        """Call this where the trainer gets control. Any save and restore around the loading is over by then."""
        with self._lock:
            for watched in self._globals.values():
                seed = kinds.torch_seed(watched.generator)
                if watched.clobbered_at or (seed != watched.settled_seed and not here.own_loop):
                    emit_once(GlobalReseeded(watched.global_name, watched.clobbered_at))
                watched.replaced, watched.clobbered_at, watched.settled_seed = None, "", seed

    def begin_epoch(self) -> None:
        """Forget what was drawn so far, and look closely again."""
        with self._lock:
            self._looks_left = _LOOKS_PER_EPOCH
            self._draws.clear()
            for watched in self._others.values():
                watched.began_as = ""
            for watched in self._all():
                self._reseed_at_its_start(watched)
                watched.sync()
                watched.fresh, watched.settled_seed = False, watched.torch_seed
                watched.replaced, watched.clobbered_at = None, ""

    def look(self, step: int | None = None, *, fetching: bool = True) -> list[Draw]:
        """Return the draws since the last look."""
        if not self.active or not here.iterating:
            return []
        with self._lock:
            self._looks_left -= 1
            for watched in self._all():
                self._note_draw(watched)
                if watched.global_name:
                    if watched.replaced and watched.fingerprint == watched.replaced[1]:  # by a call that we cannot hook
                        watched.put_back()
                    elif not watched.clobbered_at:
                        watched.replaced = None
                elif sys.getrefcount(watched.generator) <= 2:  # NumPy's generators take no weak references
                    del self._others[id(watched.generator)]
                watched.fresh = False
            draws, self._draws = self._draws, []
            if fetching and _reseeds("drawn"):
                self._reseed_drawn({draw.generator for draw in draws})
            return [draw._replace(step=step) for draw in draws]

    def moment(self) -> Moment:
        with self._lock:
            saved = [(watched, copy.copy(watched), kinds.save(watched.generator)) for watched in self._all()]
            return Moment(saved, self._draws[:])

    def _go_to(self, moment: Moment) -> None:
        with self._lock:
            for watched, before, state in moment.generators:
                kinds.restore(watched.generator, state)
                vars(watched).update(vars(before))
            self._draws = moment.draws[:]

    @contextmanager
    def rewound(self, to: Moment | None = None) -> Iterator[None]:
        """Undo whatever the block draws. With `to`, it draws what was drawn after that moment."""
        now = self.moment()
        self._go_to(to or now)
        try:
            yield
        finally:
            self._go_to(now)

    def _note_draw(self, watched: _Watched) -> None:
        start, seed = watched.fingerprint, watched.torch_seed
        watched.sync()
        if watched.torch_seed is not None and watched.torch_seed != seed:
            start, watched.fresh = kinds.fingerprint_of_torch_seed(watched.torch_seed), True
        if start and watched.fingerprint != start:
            # Code can overwrite a global generator unseen right after seeding it, so there the end must agree too.
            if watched.global_name and watched.fresh:
                start += watched.fingerprint
            self._draws.append(Draw(watched.name, start, watched.fresh, id(watched.generator)))
            watched.fresh = False

    def _reseed_at_its_start(self, watched: _Watched) -> None:
        if here.scenario.get(Reseed) == Reseed(LATER_TWINS):
            watched.began_as = kinds.fingerprint(watched.generator)
            others = (each for each in self._others.values() if each is not watched)
            if not watched.global_name and any(each.began_as == watched.began_as for each in others):
                kinds.reseed_from_its_state(watched.generator)
        elif not _reseeds("drawn"):
            self._reseed_once(watched)

    def _reseed_drawn(self, drawn: set[str]) -> None:
        for watched in self._all():
            if watched.name in drawn:
                self._reseed_once(watched)
                watched.sync()

    def _reseed_once(self, watched: _Watched) -> None:
        reseed = here.scenario.get(Reseed)
        if reseed and not watched.reseeded and reseed.generator in (watched.name, EVERY_GENERATOR):
            watched.reseeded = True
            kinds.reseed_from_its_state(watched.generator)


def _reseeds(when: str) -> bool:
    return bool((reseed := here.scenario.get(Reseed)) and reseed.when == when)


watch = Watch()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watch.after_fork)
