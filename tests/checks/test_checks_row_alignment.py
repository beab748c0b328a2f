"""Each row of a batch must hold the fields of one sample."""

import numpy as np
import pytest
from simulator import judged, run, shuffled, trace

from repro_loader.recording.loading.cells import cells_of_batch, cells_of_sample

NAME = "misaligned-batch"


def sample(index):
    return {"wave": np.arange(1.0, 2 + index * 5 % 7) + 100 * index, "label": 1000 + index * index % 11}


def padded(samples):
    return np.stack([np.pad(each["wave"], (0, 8 - len(each["wave"]))) for each in samples])


def labels(samples):
    return np.array([each["label"] for each in samples])


def lengths(samples):
    return np.array([len(each["wave"]) for each in samples])


def by_length(samples):
    return sorted(samples, key=lambda each: -len(each["wave"]))


def collated(collate, batches=8, size=6, make=sample):
    samples = [make(index) for index in shuffled(range(batches * size), 0)]
    happened = []
    for number in range(batches):
        own = samples[number * size : (number + 1) * size]
        happened += [*map(cells_of_sample, own), cells_of_batch(collate(own), number)]
    return judged("quality", trace(happened, run(follow_samples=True)))


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: (padded(samples), labels(samples)),
        lambda samples: (padded(by_length(samples)).T, labels(by_length(samples)), lengths(by_length(samples))),
        lambda samples: (padded(samples[1:]), labels(samples[1:])),
        lambda samples: (padded(samples), labels(samples), labels(samples[::-1])),
        list,
    ],
    ids=["padded", "sorted", "dropped", "mixup", "uncollated"],
)
def test_whole_samples_may_be_moved(collate):
    assert collated(collate).passed(NAME)


def test_a_field_that_is_left_out_of_a_sort_fails():
    result = collated(lambda samples: {"x": padded(by_length(samples)), "y": labels(samples)})
    fact = result.only(NAME, "In 8 of 8 batches, field 'label' of the samples comes in another order than field 'wave'")
    assert (fact.witness[0].startswith("batch 0, row "), fact.witness[0].endswith("field 'y'")) == (True, True)
    assert fact.witness[1].split()[-1] != fact.witness[2].split()[-1]


def test_lengths_that_are_left_out_of_a_sort_fail():
    result = collated(lambda samples: (padded(by_length(samples)), labels(by_length(samples)), lengths(samples)))
    result.only(NAME, "the length of field 'wave' of the samples comes in another order")


def test_labels_from_the_batch_before_fail():
    earlier = [np.zeros(6)]

    def collate(samples):
        earlier.append(labels(samples))
        return padded(samples), earlier[-2]

    collated(collate).only(NAME, "In 7 of 8 batches, field 'label' of the samples comes from other samples")


@pytest.mark.parametrize(
    ("collate", "reason"),
    [
        (lambda samples: (padded(samples) / 3, labels(samples) / 3), "no field that tells the samples apart"),
        (lambda samples: (padded(samples), labels(samples) / 3), "only field 'wave' of the samples is found"),
        (
            lambda samples: (padded(samples), labels(samples) / 3, lengths(samples)),
            "field 'label' of the samples is not",
        ),
    ],
)
def test_a_field_that_was_transformed_cannot_be_followed(collate, reason):
    assert reason in collated(collate).why_unchecked(NAME)


def test_a_few_rows_may_match_by_chance():
    def make(index):
        return {**sample(index), "label": 1000 + index % 3}

    def collate(samples):
        return padded(samples), labels(samples[1:] + samples[:1])

    assert "too few rows" in collated(collate, batches=1, make=make).why_unchecked(NAME)


def test_labels_that_are_mapped_to_others_are_not_those_of_other_samples():
    def make(index):
        return {**sample(index), "label": index % 2}

    assert not collated(lambda samples: (padded(samples), 1 - labels(samples)), 60, 2, make).found


def test_with_no_samples_nothing_is_checked():
    assert judged("quality", trace()).why_unchecked(NAME) == "no DataLoader loaded samples one by one"
