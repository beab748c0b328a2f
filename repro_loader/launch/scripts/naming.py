"""Name a script's loaders alike in every run, and guess from the script's own words what each is for."""

from __future__ import annotations

import itertools
import linecache
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from repro_loader.history.values.fields import attributes
from repro_loader.recording.callsite import callers, is_users, location, origin
from repro_loader.recording.loading import loaders

_FRAMES = 4  # of the user's; the outer ones tell apart the loaders that one helper builds
_MOST_WRAPPERS = 4
_PURPOSES = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("val", "vali", "valid", "validate", "validation", "dev", "holdout", "heldout"), "validation"),
    **dict.fromkeys(("eval", "evaluate", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
}
_WORD = re.compile("[A-Z]?[a-z]+")
_ASSIGNED = re.compile(r"\s*([\w.,\[\]'\" ]+?)\s*(?::[^=]+)?=[^=]")


def _purpose(texts: Iterable[str]) -> str:
    """Return what the first text to have any of the telling words says."""
    for text in texts:
        words = (re.sub("(data)?_?(loader|set)s?$", "", word.lower()) for word in _WORD.findall(text))
        if said := {_PURPOSES[word] for word in words if word in _PURPOSES}:
            return "train" if "train" in said else max(said)  # `train_eval_loader` holds training data
    return ""


def _line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


@dataclass(frozen=True)
class Place:
    """Where in the script something happens."""

    stack: tuple[str, ...] = ()  # the innermost line first
    variable_says: str = ""  # "train", "validation", "test" or ""
    function_says: str = ""

    @classmethod
    def of_caller(cls, *, assigns: bool) -> Place:
        frames = [frame for frame in callers() if origin(frame.f_code.co_filename) in ("user", "library")]
        own = list(itertools.islice(filter(is_users, frames), _FRAMES))
        # A line such as `trainer.train()` says nothing about a loader that the library builds or iterates.
        lines = [_line(frame) for frame in itertools.takewhile(is_users, frames)]
        if assigns:
            lines = [match[1] for match in map(_ASSIGNED.match, lines) if match and "," not in match[1]]
        functions = (frame.f_code.co_name for frame in frames)
        return cls(tuple(map(location, own)), _purpose(lines[: _FRAMES if assigns else 1]), _purpose(functions))


@dataclass(frozen=True)
class Birth:
    place: Place = Place()
    number: int = 0  # among the loaders that were built there before one was used
    sampler_site: str = ""

    def purpose(self, use: Place) -> str:
        """One function called `train` may well build and iterate every loader, so that word counts last."""
        clues = (use.variable_says, self.place.function_says, use.function_says)
        return self.place.variable_says or min(clues, key=lambda clue: (not clue, clue == "train"))


def _datasets_in(loader: Any) -> Iterator[Any]:
    for _ in range(_MOST_WRAPPERS):
        if (loader := attributes(loader).get("dataset")) is None:
            return
        yield loader


def _mark_of(dataset: Any) -> object:
    """Keeping a dataset would be a leak, and a later object may get its id."""
    return id(dataset), type(dataset), loaders.declared_length(dataset)


class Names:
    """A loader that is built anew for each epoch keeps its name, and so does one that a framework rebuilds."""

    def __init__(self) -> None:
        self._births: dict[int, Birth] = {}  # by the id of a loader, or of something that holds one
        self._of_datasets: dict[object, Birth] = {}
        self._sampler_sites: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._unused: Counter[tuple[str, ...]] = Counter()
        self._sizes: dict[Birth, list[int | None]] = defaultdict(list)

    def note_sampler(self, sampler: Any) -> None:
        if (frame := next((each for each in callers() if each.f_locals.get("self") is not sampler), None)) is not None:
            self._sampler_sites[sampler] = location(frame) if is_users(frame) else ""

    def note_loader(self, loader: Any, holders: Iterable[Any]) -> None:
        builder = next((frame for frame in callers() if origin(frame.f_code.co_filename) != "torch"), None)
        earlier = (self._of_datasets.get(_mark_of(dataset)) for dataset in _datasets_in(loader))
        if not (birth := None if builder is None or is_users(builder) else next(filter(None, earlier), None)):
            place, samplers = (
                Place.of_caller(assigns=True),
                (loader.sampler, getattr(loader.batch_sampler, "sampler", 0)),
            )
            sites = [site for sampler, site in self._sampler_sites.items() if any(sampler is each for each in samplers)]
            birth = Birth(place, self._unused[place.stack], next(iter(sites), ""))
            self._unused[place.stack] += 1
        self._of_datasets[_mark_of(loader.dataset)] = birth
        self._births.update(dict.fromkeys(map(id, (loader, *holders)), birth))

    def knows(self, source: Any) -> bool:
        return id(source) in self._births

    def of(self, source: Any) -> tuple[str, Birth]:
        birth = self._births.get(id(source), Birth())
        self._unused[birth.place.stack] = 0
        size, sizes = loaders.declared_length(getattr(source, "dataset", None)), self._sizes[birth]
        sizes += [] if size in sizes else [size]
        return f"{' < '.join(birth.place.stack)} {birth.place.function_says} {birth.number}.{sizes.index(size)}", birth
