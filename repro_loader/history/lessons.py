"""The events of the last two stages: what a model was given, and what it was trained on."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import field

from repro_loader.history.events import Event
from repro_loader.history.values.rows import Column

NO_TARGET = NO_TOKEN = -1  # A position has no token where the model was given a picture or a learnt vector.
UNKNOWN = -2  # a target that is no single token, or a reach that was not seen


class Reach(NamedTuple):
    """For each position, the first and the last position of its row that it can see."""

    first: Column
    last: Column


class Lesson(Event):
    """One table of tokens, and what the loss asked for at each of its positions. Tables are stored row after row."""

    width: int
    tokens: Column
    targets: list[Column] = field(default_factory=list)  # one for each head whose loss was understood
    companions: list[Column] = field(default_factory=list)  # whole numbers that came with it, as masks and positions do
    reach: Reach | None = None
    # The rows that some gradient came back to, or None if a further loss had no values to show that.
    learning_rows: list[int] | None = field(default_factory=list)
    predicts_tokens: bool = False  # the model scored its vocabulary, whether or not the loss was understood
    is_rewarded: bool = False  # the loss weighs rows against each other, so a row may rightly count for nothing
    site: str = ""  # the line that built the labels
    fields: list[str] = field(default_factory=list)  # those of the batch, where it was read by their names


class Vocabulary(Event):
    """What the pipeline's tokenizer says of the tokens that were seen."""

    words: dict[int, str]
    special: list[int]
    end: int | None = None


class RaggedSamples(Event):
    """The samples of a batch had sequences of whole numbers that differ in length."""

    endings: list[int]  # for each field whose sequences all end alike, that number


class FieldUse(Event):
    """What the training steps so far have left unused."""

    fields: dict[str, str]  # each with the stage that it got to: "dataset", "sample" or "batch"
    idle_layers: list[str]  # never called, though they have parameters to train
    is_complete: bool  # both the samples and the batches were seen


class Exchange(Event):
    """A rank did something that can bring results together, or that ends the time for it."""

    way: str  # "collective", "collective in the model", "file" or "backward"
