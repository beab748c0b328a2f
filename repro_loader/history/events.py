"""The events that probes record. They state what happened and judge nothing."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import field

from repro_loader.history.values.rows import INDEX, Column, Rows
from repro_loader.history.values.text import Text


class Event(msgspec.Struct, kw_only=True, tag=True, omit_defaults=True):
    """A history stores each under its class's name, so a change to a name or a field needs a new version."""

    time: int = 0  # nanoseconds on the host's monotonic clock
    pid: int = 0
    thread: str = ""
    rank: int = 0
    worker: int | None = None
    pass_id: int = 0  # in a script, until its trace is split into streams

    @property
    def who(self) -> str:
        return reader_name(self.rank, self.worker)


class RunEvent(Event):
    """It concerns a script's whole run, even where it happens within a pass of one loader."""


def reader_name(rank: int, worker: int | None) -> str:
    return f"rank {rank}" if worker is None else f"rank {rank} worker {worker}"


# The life of a rank


class Built(Event):
    kind: str  # loader, dataset, sampler, iterable, loop or script
    adapted: bool = False  # an instance, whose workers and sampler the harness overrode
    has_set_epoch: bool = False
    state: str = ""  # who wrote its state_dict: "own", "library" (an inner part's), or "" if it has none
    single_use: bool = False  # an iterator, which owes no second epoch
    endless: bool = False  # its code has no way to end an epoch


class Placed(Event):
    """The rank runs on one of several nodes."""

    node: str


class Definition(Event):
    """Where the user wrote a part of the pipeline."""

    role: str  # target, dataset, stream, sampler, collate or state
    site: str  # FILE:LINE (NAME)


class EpochStart(Event):
    epoch: int
    declared: int | None = None  # len(pipeline)
    consumed: int = 0  # batches of it, before a resume


class EpochEnd(Event):
    epoch: int
    truncated: bool = False  # it was not read to its end


class Listed(Event):
    """All the indices that a sampler gives in an epoch, whether or not they were loaded."""

    epoch: int
    rows: Rows
    sizes: Column  # of its batches


class Finished(Event):
    pass


FailureKind = Literal[
    "",
    "skip",
    "needs-workers",
    "refusal",  # an explicit assert or ValueError
    "pickling",
    "died",
    "misuse",
    "against-cuda",  # Simulated devices refused what real ones do.
    "no-memory",  # We ended or refused the run.
]


class Failure(RunEvent):
    phase: str  # setup, import, build, iterate, save, restore or exit
    error: str
    traceback: str = ""
    site: str = ""
    kind: FailureKind = ""
    exception: str = ""  # the name of its class
    call: str = ""  # the line of code at `site`
    # It was raised while data was loaded, or by Python itself in the user's code, so no device can be its cause.
    raised_at: str = ""  # the innermost line of the user's or of a library
    is_apart_from_devices: bool = False


class Hang(Event):
    stacks: dict[str, str]


class ResumeAware(Event):
    """A loop read `env.resume_at`."""


class EmptyPass(Event):
    """A loader that was restored between two epochs gave nothing until it was iterated again."""


class ProbeFailed(RunEvent):
    """A probe raised or failed its self-test, and was switched off."""

    probe: str
    error: str


# Scripts

# The streams of a script that trains, or evaluates, on no loader.
MODEL_INPUTS, EVALUATED_INPUTS = "the model's inputs", "the model's inputs in evaluation"


class PassOf(Event):
    """A pass is the next epoch of a stream."""

    stream: str
    loader: str  # equal for two streams of one loader
    purpose: str  # what the script's names suggest: "train", "validation", "test" or ""
    built: str
    used: str
    sampler_site: str = ""
    extra_passes: int = 0  # how far beyond its last epoch the training had gone
    trained_before: int = 0  # for an evaluation, the batches that its rank had loaded for training; set by the split


class PassInherits(Event):
    """From the time `since`, what is recorded for another pass belongs to this one."""

    source: int
    since: int


class PassCut(Event):
    """The harness ended a pass early."""

    batches: int


class Step(Event):
    """The script worked on the latest batch of a pass."""

    backward: bool  # it computed gradients


class Replayed(Event):
    """After a pass was over, training went on with its batches, with no other pass of that loader in between."""


class OptimizerStep(RunEvent):
    pass


class Seeds(Event):
    """How the generators of a script with no loader were seeded, by their names."""

    seeds: dict[str, str]


class OwnWorkers(Event):
    """The worker count that a script gave a loader, before the harness chose another."""

    count: int


class DataParallel(RunEvent):
    """The model's gradients are averaged over ranks."""

    ranks: list[int] = field(default_factory=list)  # this rank's partners in that, where they are known


class ModelParallel(RunEvent):
    """These ranks hold parts of one model, or of one sequence, and so must be given the same batches."""

    ranks: list[int]


class Mesh(Event):
    shape: list[int]
    needed_ranks: int


class LargeModel(Event):
    """The run was ended while it built a model that is too large to be real."""


class BuiltModel(Event):
    parameters: int
    was_read: bool = False  # it is hollow, and numbers were made up for the script
    has_skipped_draws: bool = False  # it is hollow, and a real one would have moved torch's global generator


class NextFile(Event):
    """A reader went on from one file of its data to another."""

    batches: int  # of this pass, before that


class ToleratesUnevenRanks(Event):
    """The loop runs under torch's `Join`."""


class AskedForRank(Event):
    """The script, or a library of its, read a variable of `torchrun`."""


class JoinedGroup(Event):
    """The script asked for a process group."""


class StartsRanks(Event):
    count: int


class Saved(RunEvent):
    """The script began to write something that looks like a checkpoint."""

    file: str


class Loaded(Event):
    """The script opened a file to read it, before it got to any data."""

    file: str


class Restarted(Event):
    pass


class ScriptEnded(Event):
    """The script got to its own end."""


class ScriptStopped(Event):
    """A script raised outside its loaders, after the harness had cut one short."""

    error: str


# Data


class Sample(NamedTuple):
    position: int | None  # the index, resolved through Subset and ConcatDataset
    fields: dict[str, str]  # a digest for each field
    shown: dict[str, str]  # readable values, for the first samples only


class Draw(NamedTuple):
    """A generator advanced."""

    generator: str  # the same in every run: its kind, and the code that made or seeded it
    start: str  # equal where two draws gave the same numbers
    fresh: bool  # it was made or seeded for this very step
    instance: int = 0  # tells apart the generators of one process
    step: int | None = None  # the sample within the fetch, or None for the batch as a whole

    @property
    def is_as_the_trainer_left_it(self) -> bool:
        """Whether it is a global generator that only the harness or torch has seeded."""
        return self.generator.startswith("global") and " seeded at " not in self.generator


class Loader(Event):
    """A DataLoader began a pass."""

    dataset: int = 0  # tells the datasets of one rank apart
    stream: bool = False
    workers: int = 0
    start: str = "fork"
    batch_size: int | None = None
    drop_last: bool = False
    batched: bool = True  # it collates samples; otherwise each of its items may be a whole batch
    pins: bool = False
    in_order: bool = True
    endless: bool = False  # the code of its stream or its sampler has no way to end
    shuffles_globally: bool = False  # its order comes from torch's global generator
    seeds_globally: bool = False  # so do the seeds of its workers
    size: int | None = None
    parts: list[int] = field(default_factory=list)  # the lengths of the datasets that indices resolve to
    members: list[list[int]] = field(default_factory=list)  # [number, first, end] in the outermost ConcatDataset


class LoaderEnd(Event):
    """A DataLoader inside a loop ran to its end."""

    declared: int
    batches: int


class Fetch(Event):
    """A reader loaded and collated one batch."""

    digest: str
    rows: Rows  # one for each sample, as it was before collation
    number: int = 0
    began: int = 0
    draws: list[Draw] = field(default_factory=list)
    detailed: bool = True

    @property
    def samples(self) -> list[Sample]:
        indices = self.rows.columns.get(INDEX)
        return [
            Sample(
                position=None if indices is None else int(indices[row]),
                fields={path: str(self.rows.columns[path][row]) for path in self.rows.fields},
                shown=self.rows.shown.get(row, {}),
            )
            for row in range(self.rows.count)
        ]


class Yielded(Event):
    """A DataLoader handed a batch to the user's wrapper or loop."""

    digest: str
    dataset: int = 0  # as in `Loader`


class Batch(Event):
    """The training loop received a batch."""

    epoch: int
    digest: str
    fields: dict[str, str] = field(default_factory=dict)
    shown: dict[str, str] = field(default_factory=dict)
    volume: int = 1  # how many values it holds
    rows: Rows | None = None  # the batch cut into rows, unless it cannot be or torch stacked it from the samples
    columns: Rows | None = None  # the same along its second axis, where that is shared too
    keys: Rows | None = None  # from `key`, or a sampler's indices
    detailed: bool = True
    text: Text | None = None  # its rows of tokens
    text_field: str = ""
    labels: list[str] = field(default_factory=list)  # the values of the field that `mixture` names


class Value(NamedTuple):
    """One field of one sample, for a person to look at."""

    text: str
    pieces: list[tuple[str, bool]] = []  # noqa: RUF012  # of a row of tokens, each with whether it is trained on
    picture: bytes = b""  # a small PNG


class Contents(Event):
    """What a batch holds, row by row."""

    epoch: int
    number: int
    rows: list[dict[str, Value]]


class Files(Event):
    """The files that were opened for each sample of the fetch with this digest."""

    digest: str
    by_sample: list[list[str]]


class Requested(Event):
    """The indices that a virtual rank's sampler gives for one step."""

    epoch: int
    number: int
    indices: list[int]
    has_draws: bool = False  # loading them drew random numbers


class Source(Event):
    """What the user says that an epoch should deliver."""

    rows: Rows
    text: Text | None
    is_flat: bool = False  # its items are single numbers


class DeclaredMixture(Event):
    field: str | None  # None for the members of a ConcatDataset, which are then named by their numbers
    shares: dict[str, float]


class Undigested(Event):
    """The contents of a field could not be read."""

    path: str
    kind: str


class Ignored(Event):
    """A name in `ignore` matched a field."""

    name: str


class Delay(Event):
    point: str
    began: int


class Parameters(Event):
    """A factory's keyword parameters."""

    names: list[str]
    drawable: dict[str, dict[str, Any]]  # "choices", or an int's "ge", "le" and "multiple_of"


# Virtual ranks


class NextScenario(Event):
    """The events that follow are those of the next virtual scenario."""


class NeedsRealRanks(Event):
    reason: str


# Randomness


class RankDraws(Event):
    """Draws in a rank outside any fetch: a sampler's, a wrapper's or a loop's."""

    draws: list[Draw]


class GlobalReseeded(Event):
    """Loading seeded a global generator of the training process."""

    generator: str
    site: str


class OutsideInput(Event):
    """The pipeline read something that differs from run to run."""

    source: str
    site: str
    by_library: bool = False


class EntropyReplaced(Event):
    """A generator that took its state from the OS was then given a seed."""

    site: str  # where it took that state


class GlobalStates(Event):
    """The fingerprints of a rank's global generators, at the start or the end of an epoch."""

    states: dict[str, str]


class Move(NamedTuple):
    """A generator drew, or was given a seed or a saved state."""

    kind: str  # "draw", "seed" or "restore"
    generator: str
    instance: int
    before: str
    after: str
    site: str = ""


class Moves(Event):
    """What the generators did for one sample, in order. Between two settings, the order of draws is not known."""

    index: int | None
    moves: list[Move]


class Prefilled(Event):
    """A `__getitem__` drew random numbers before the first epoch."""

    site: str
    calls: int
    indices: int  # how many different ones
    is_partial: bool = False  # the build went on for longer than it was watched


# Single samples


class Swallowed(NamedTuple):
    kind: str
    raised_at: str
    caught_at: str
    message: str


FILE = "file"  # among the origins of a sample


class Read(Event):
    """One sample was loaded, and its code was followed."""

    index: int | None
    swallowed: list[Swallowed]
    # For each variable that held a whole number: None if that was always the index, or else its last other value.
    variables: dict[str, int | None]
    getters: set[str]  # the site of each `__getitem__` that ran
    fields: dict[str, str]
    shown: dict[str, str]
    blank: list[str]  # the fields that are None, or an array of one value
    volume: int
    # The first file that was opened for it, and its index in each dataset within the loader's, by that one's id.
    origins: dict[str, str] = field(default_factory=dict)


class Cell(NamedTuple):
    """The values of one field of one sample, in a form that outlasts stacking, padding and a change of type."""

    total: int  # the sum of their hashes
    size: int
    ends: tuple[int, int]  # the hashes of the first and the last, either of which may be padding
    shown: str
    number: float | None = None  # the value itself, if it is a single number


class SampleCells(Event):
    cells: dict[str, Cell]
    lengths: dict[str, Cell]  # of its fields, which a collate function may add to the batch


class BatchCells(Event):
    number: int
    columns: list[tuple[str, list[Cell]]]  # a field has one for each axis along which its rows may lie
    regrouped: list[tuple[str, list[Cell]]]  # fields that were joined end to end, cut by what may be numbers of rows


class InvariantHeld(Event):
    pass


class InvariantBroken(Event):
    batch: int
    error: str
    site: str


# Locks


class LockUse(NamedTuple):
    identity: str  # equal only where two holders exclude each other
    name: str


class SectionVisit(RunEvent):
    name: str
    entered: int
    left: int
    locks: list[LockUse] = field(default_factory=list)  # held from entry to exit
    site: str = ""

    def overlaps(self, other: SectionVisit) -> bool:
        return self.entered < other.left and other.entered < self.left


class LockWait(RunEvent):
    """A thread asked for one lock while it held others."""

    wanted: LockUse
    locks: list[LockUse]
    site: str = ""


# Devices


class Devices(Event):
    simulated: bool
    own: int = 0  # the rank's device


class DeviceUse(RunEvent):
    action: str
    device: int  # numbered across the host, whichever devices the rank can see
    site: str = ""


class NoSuchDevice(RunEvent):
    """A rank asked for a device that its node does not have."""

    device: int
    count: int
    site: str = ""


class PinnedBatch(Event):
    """A loader with `pin_memory=True` handed out a batch."""

    unpinned: list[str]
    container: str = ""


# State and resources


class Overwritten(Event):
    what: str  # "sample" or "batch"
    field: str
    before: str
    after: str


class Reread(Event):
    """Data was read more than once, and what is stored was compared before and after."""

    changed: str | None = None  # the stored value that reading changes
    field: str = ""  # where two reads with the same randomness differed, the field; `first` and `second` are its values
    first: str = ""
    second: str = ""
    of_store: bool = False  # the two values are those of the stored value instead
    doubt: str = ""  # why a change cannot be ruled out


class HandleUse(Event):
    path: str
    description: str


class PickleTrial(Event):
    path: str | None = None  # the attribute that fails
    error: str = ""
    site: str = ""


class Census(Event):
    moment: str  # "epoch" or "discarded"
    held: dict[str, dict[str, int]]  # by kind, such as descriptors, how many there are of each description


class PrivateMemory(Event):
    size: int  # bytes, beyond what the batches in flight explain


class Footprint(RunEvent):
    size: int  # bytes that a rank has taken at its peak, beyond those that it was forked with


class SharedMemoryFull(Event):
    """When the run ended, /dev/shm had no room left."""


# What the host needs to know in order to make later runs faster


class Library(NamedTuple):
    name: str  # a module
    variables: dict[str, str]  # those that had been changed by the time of its import


class Imports(RunEvent):
    libraries: list[Library]  # those that seem safe to import before forking
    seconds: float
    stopped_at: str = ""  # the slow one, in whose import the rank ended itself
    packages: list[str] = field(default_factory=list)  # all the installed ones that it asked for, loaded or not
    are_all: bool = True  # otherwise a script ended before its data, and will import more


class SideEffect(Event):
    """The pipeline wrote a real file or used a socket, so two runs at once could disturb each other."""


class Sandboxed(Event):
    way: str  # overlay, supervisor, Landlock or unenforced
    began: int  # when the run did, on the clock of `time`
    written: dict[str, int]  # for the first files that it left, when each was last written


class WriteRefused(RunEvent):
    """The sandbox could not take a write."""

    path: str  # "" where only the writer's error is known, which then stands as the call
    call: str
    reason: str
    site: str = ""
    may_only_read: bool = False  # The file was opened for both, and can still be read.

    @property
    def explanation(self) -> str:
        what = f"its write to {self.path}" if self.path else "a write"
        call = f"{self.call}, at {self.site}" if self.site else self.call
        return f"{what} was refused ({call}): {self.reason}; --in-place lets it write to the real files"
