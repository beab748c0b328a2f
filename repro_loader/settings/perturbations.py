"""The ways in which a run can depart from a plain one.

Each is plain data, since it travels in tokens and reports. A probe names those that switch it on, and installs itself.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

BETWEEN_EPOCHS = -1
OTHER_HASH_SEED = 2
# In place of a generator's name: all of them, or each that starts from the state that another has started from.
EVERY_GENERATOR, LATER_TWINS = "*", "<twins>"

HabitKind = Literal["break", "stray-next"]


class Position(NamedTuple):
    """A point in training: `batch` batches of `epoch` have been consumed."""

    epoch: int
    batch: int


@dataclass(frozen=True)
class Perturbation:
    key: ClassVar[str]  # in a scenario's JSON
    label: ClassVar[str] = ""  # in its description; a field's name in braces stands for its value
    # The run answers one question. What it delivers, and how it ends, may be our doing and not the pipeline's.
    is_experiment: ClassVar[bool] = False
    # The run must give the very batches of a plain one, so it has nothing else to show.
    is_only_compared: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.label.format(**vars(self))

    def to_json(self) -> Any:
        values = [_as_lists(getattr(self, field.name)) for field in dataclasses.fields(self)]
        return values[0] if len(values) == 1 else values or True

    @classmethod
    def from_json(cls, value: Any) -> Perturbation:
        count = len(dataclasses.fields(cls))
        return cls(*([value] if count == 1 else value if count else []))


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, tuple) else value


# What may happen to any real launch


@dataclass(frozen=True)
class Rerun(Perturbation):
    key, label, is_only_compared = "attempt", "rerun", True
    attempt: int = 1


@dataclass(frozen=True)
class HashSeed(Perturbation):
    key, label, is_only_compared = "hash_seed", "PYTHONHASHSEED={seed}", True
    seed: int = OTHER_HASH_SEED


@dataclass(frozen=True)
class MixHashSeeds(Perturbation):
    """Every other rank has another hash seed."""

    key, label = "mixed_hash_seeds", "ranks on two hash seeds"


@dataclass(frozen=True)
class Delays(Perturbation):
    """Jitter at every delay point, or one worker or rank held back until the others overtake it, or all of these."""

    key, is_only_compared = "delays", True
    kind: Literal["jitter", "stall-worker", "stall-rank", "all"]
    variant: int = 0  # seeds the jitter, or picks who is held back

    def __str__(self) -> str:
        return f"injected {'delays' if self.kind == 'all' else self.kind}"


@dataclass(frozen=True)
class Habit(Perturbation):
    """The loop leaves its first epoch after one batch, or takes one batch from a stray iterator before it."""

    key, label = "habit", "{kind}"
    kind: HabitKind


@dataclass(frozen=True)
class Resume(Perturbation):
    """Save at each point, and go on in fresh processes."""

    key, label = "resume", "resumed"
    points: tuple[Position, ...]

    @classmethod
    def from_json(cls, value: Any) -> Resume:
        return cls(tuple(Position(*point) for point in value))


@dataclass(frozen=True)
class ResumeOn(Perturbation):
    """The counts after the last save."""

    key = "resume_on"
    ranks: int
    workers: int


@dataclass(frozen=True)
class WithholdEpoch(Perturbation):
    """`set_epoch` is not called before a state is loaded."""

    key = "state_has_epoch"


@dataclass(frozen=True)
class Scout(Perturbation):
    """The first run, which measures the epoch and may stop by the clock. A failure in it is the pipeline's own."""

    key = "scout"


# Experiments


@dataclass(frozen=True)
class Experiment(Perturbation):
    is_experiment = True


@dataclass(frozen=True)
class Join(Experiment):
    """The run's other perturbations each stand for a run of their own, which is spared if this one shows nothing."""

    key = "join"
    is_judged_as_plain: bool = False


@dataclass(frozen=True)
class Extend(Experiment):
    """It reads more epochs or more batches than the others, to tell a pattern from chance."""

    key = "extend"
    purpose: Literal["epochs", "shares"]


@dataclass(frozen=True)
class GiveDevices(Experiment):
    key = "give_devices"


@dataclass(frozen=True)
class HideDevices(Experiment):
    key = "hide_devices"


@dataclass(frozen=True)
class ReverseListings(Experiment):
    key, label, is_only_compared = "reverse_listings", "directories listed in reverse", True


@dataclass(frozen=True)
class LeaveUnseeded(Experiment):
    """The global generators are left as a fresh interpreter has them."""

    key, label, is_only_compared = "leave_unseeded", "not seeded by the harness", True


@dataclass(frozen=True)
class ReadTwice(Experiment):
    key = "read_twice"


@dataclass(frozen=True)
class TryPickling(Experiment):
    key = "try_pickling"


@dataclass(frozen=True)
class WatchInputs(Experiment):
    """Does the code read OS entropy, the clock or the process id?"""

    key = "watch_inputs"


@dataclass(frozen=True)
class CountResources(Experiment):
    """Does anything grow from epoch to epoch? With `rebuilds`, each epoch has a pipeline of its own."""

    key = "count_resources"
    rebuilds: bool = False


@dataclass(frozen=True)
class Reseed(Experiment):
    """One generator is moved to an unrelated state, to see what depends on it."""

    key = "reseed"
    generator: str = EVERY_GENERATOR
    # From its seeding in the build on, from the start of each epoch on, or only once it has drawn in a fetch.
    when: Literal["build", "epoch", "drawn"] = "epoch"


@dataclass(frozen=True)
class FollowSamples(Experiment):
    """Follow single samples through the code. That is slow, so one run serves every check that needs it."""

    key = "follow_samples"


@dataclass(frozen=True)
class WatchCheckpoints(Experiment):
    key = "watch_checkpoints"


@dataclass(frozen=True)
class ReadSource(Experiment):
    """The run reads the user's `source` in place of the target, since only a rank imports the user's code."""

    key = "read_source"


@dataclass(frozen=True)
class Inspect(Experiment):
    """Record what these batches hold. Virtual ranks go straight to the first, counting on through all epochs."""

    key = "inspect"
    batches: tuple[Position, ...]

    @classmethod
    def from_json(cls, value: Any) -> Inspect:
        return cls(tuple(Position(*each) for each in value))


KINDS: tuple[type[Perturbation], ...] = (
    *(kind for kind in Perturbation.__subclasses__() if kind is not Experiment),
    *Experiment.__subclasses__(),
)
