"""A swallowed exception is a fault only where something came in the sample's place."""

import pytest
from simulator import judged, run, trace

from repro_loader.history import events

NAME = "substituted-sample"
DAMAGED = events.Swallowed("OSError", "io.py:3", "data.py:9", "damaged")


def read(index, image=None, errors=(), ends_on=None, blank=False):
    fields = {"image": str(index if image is None else image), "label": str(index % 2)}
    return events.Read(index, list(errors), {"index": ends_on}, set(), fields, fields, ["image"] * blank, 1)


def closeup(failed, clean=read, every=4):
    reads = [failed(index) if index % every == every - 1 else clean(index) for index in range(40)]
    return judged("quality", trace(reads, run(follow_samples=True)))


@pytest.mark.parametrize(
    ("failed", "instead"),
    [
        (lambda index: read(index, f"noisy {index}", [DAMAGED], ends_on=index + 1), "sample 4"),
        (lambda index: read(index, "grey", [DAMAGED]), "the constant grey in field 'image'"),
        (lambda index: read(index, index - 1, [DAMAGED]), "a copy of sample 2"),
    ],
)
def test_a_substitute_is_named_with_the_exception_and_its_line(failed, instead):
    fact = closeup(failed).only(NAME, "10 of 40 samples failed", "warning")
    assert fact.witness == ["sample 3: OSError: damaged", "raised at io.py:3", f"in its place came {instead}"]
    assert fact.site == "data.py:9"


@pytest.mark.parametrize("blank", [True, False])
def test_a_single_substitute_shows_if_it_is_blank(blank):
    result = closeup(lambda index: read(index, "zeros", [DAMAGED], blank=blank), every=40)
    assert result.only(NAME, "1 of 40", "warning") if blank else result.passed(NAME)


def test_a_retry_and_a_cache_miss_pass():
    assert closeup(lambda index: read(index, errors=[DAMAGED])).passed(NAME)
    assert closeup(lambda index: read(index, index + 1, [DAMAGED])).passed(NAME)


@pytest.mark.parametrize("every", [1, 3])
def test_a_second_sample_that_clean_reads_load_too_passes(every):
    def mosaic(index, errors=()):
        return read(index, errors=errors, ends_on=None if index % every else 7)

    assert closeup(lambda index: mosaic(index, [DAMAGED]), mosaic).passed(NAME)


def test_an_exception_in_every_read_hides_no_other():
    harmless = DAMAGED._replace(kind="KeyError")
    result = closeup(
        lambda index: read(index, "grey", [harmless, DAMAGED]), lambda index: read(index, errors=[harmless])
    )
    assert "OSError" in result.only(NAME, "10 of 40", "warning").witness[0]


def test_where_every_read_fails_only_empty_samples_are_known_to_be_wrong():
    closeup(lambda index: read(index, "zeros", [DAMAGED], blank=True), every=1).only(NAME, "40 of 40", "warning")

    def with_an_id(index):
        event = read(index, "zeros", [DAMAGED], blank=True)
        event.fields["id"] = str(index)
        return event

    assert "every read swallows a OSError, and field 'image'" in closeup(with_an_id, every=1).why_unchecked(NAME)


def test_with_too_few_clean_reads_nothing_is_checked():
    assert "nearly every read" in closeup(read, lambda index: read(index, errors=[DAMAGED]), 20).why_unchecked(NAME)
    assert judged("quality", trace()).why_unchecked(NAME) == "no DataLoader loaded samples one by one"


def test_a_cache_that_misses_in_the_same_reads_is_not_named_as_the_cause():
    missed = events.Swallowed("KeyError", "data.py:4", "data.py:5", "")
    result = closeup(
        lambda index: read(index, "grey", [missed, DAMAGED]), lambda index: read(index, errors=[missed][: index < 30])
    )
    assert "OSError: damaged" in result.only(NAME, severity="warning").witness[0]
