"""Changed data, and handles that workers share."""

import pytest
from simulator import Pipeline, checked, judged, run, trace

from repro_loader.history import events


def test_a_pipeline_that_changes_nothing_passes():
    pipeline = Pipeline(extra=lambda at: [events.Reread()])
    assert checked("state", pipeline, run(1, 2)).passed("mutated-source", "reused-buffer", "shared-handle")


def test_with_nothing_to_look_at_nothing_is_checked():
    result = judged("state", trace())
    assert result.why_unchecked("mutated-source") == "no data could be read twice"
    assert result.why_unchecked("reused-buffer") == "no batch was delivered"


@pytest.mark.parametrize(("field", "heading"), [("x", "field 'x'"), ("", "one sample")])
def test_a_read_that_changes_the_data_shows_both_values(field, heading):
    reread = trace([events.Reread("dataset.rows[0]", field, "1", "2")], run(read_twice=True))
    fact = judged("state", reread).only("mutated-source", "Loading changes dataset.rows[0]")
    assert fact.witness == [f"{heading}, read twice with the same randomness", "  first:  1", "  second: 2"]


@pytest.mark.parametrize(
    ("what", "field", "words", "heading"),
    [
        ("sample", "x", "before its batch is collated", "field 'x' of a sample in rank 0"),
        ("batch", "", "after it was delivered", "a batch in rank 0"),
    ],
)
def test_an_overwritten_buffer_shows_both_values(what, field, words, heading):
    fact = judged("state", trace([events.Overwritten(what, field, "1", "2")])).only("reused-buffer", words)
    assert fact.witness == [heading, "  at first: 1", "  later:    2"]


def test_an_inherited_handle_matters_only_between_several_forked_workers():
    pipeline = Pipeline(extra=lambda at: [events.HandleUse("dataset.file", "descriptor 5", worker=0)])
    fact = checked("state", pipeline, run(1, 2)).only("shared-handle", "read through dataset.file")
    assert fact.witness == ["rank 0 worker 0 uses descriptor 5, as inherited from its rank"]
    harmless = checked("state", pipeline, run(), run(1, 1), run(1, 2, start="spawn"))
    assert harmless.why_unchecked("shared-handle") == "no run had several forked workers"


def test_changes_that_pile_up_show_what_is_stored():
    reread = trace([events.Reread("dataset.rows[0]", first="1", second="2", of_store=True)], run(read_twice=True))
    assert judged("state", reread).only("mutated-source", "pile up").witness[1:] == ["  at first: 1", "  later:    2"]


def test_a_change_that_could_not_be_followed_up_is_no_pass():
    unsure = Pipeline(extra=lambda at: [events.Reread(), events.Reread(doubt="why")])
    assert checked("state", unsure, run()).why_unchecked("mutated-source") == "why"
