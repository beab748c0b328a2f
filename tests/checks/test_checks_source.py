"""The baseline must deliver the samples of the `source`."""

import pytest
from simulator import Pipeline, checked, judged, run

from repro_loader.errors import UsageError
from repro_loader.history import events
from repro_loader.history.values.rows import Rows

NAME = "missing-samples"


def against(ids, scenario=None, **others):
    samples = [{"id": str(each)} for each in ids]
    pipeline = Pipeline(
        extra=lambda at: [events.Source(Rows.of(samples, samples), None)] * bool(at.read_source), **others
    )
    return checked("coverage", pipeline, scenario or run(), source=ids)


def test_what_the_dataset_never_had_is_missing():
    assert against(range(12)).passed(NAME)
    assert against(range(15)).only(NAME, "3 of the source's 15").witness == ["never delivered: numbers 12, 13, 14"]


def test_a_prefix_proves_nothing():
    endless = against(range(15), run(max_batches=30), share=lambda at, values: values * 10, stream=True)
    assert "only a prefix" in endless.why_unchecked(NAME)


def test_a_source_that_was_not_read_proves_nothing():
    assert "source cannot be read" in judged("coverage", Pipeline().run(run()), source=range(12)).why_unchecked(NAME)


def test_a_source_of_other_samples_is_refused():
    with pytest.raises(UsageError, match="such as 100, match no field"):
        against(range(100, 112))
