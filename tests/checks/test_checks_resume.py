"""A run that is saved and restored must go on as the unbroken run does."""

import pytest
from simulator import Noise, Pipeline, checked, dealt, run, scenarios_of, shuffled

from repro_loader.history import events
from repro_loader.settings.perturbations import BETWEEN_EPOCHS, Position

NAME = "resume-mismatch"
ALL = list(range(12))
MIDDLE = (Position(0, 2),)
FORGOTTEN_NOISE = [Noise(lambda at, value: bool(at.resume))]


def resuming(order=ALL, state="own", **others):
    """A pipeline that delivers `order` in an epoch that was broken off."""
    return Pipeline(lambda at, values: dealt(at, order if at.resume else values), built={"state": state}, **others)


def resumed(pipeline, points=MIDDLE, on=None, **scenario):
    return checked("resume", pipeline, run(**scenario), run(resume=points, resume_on=on, **scenario))


def test_a_faithful_resume_passes():
    result = resumed(resuming(), ranks=2, epochs=2)
    assert (result.passed(NAME), result.notes) == (True, "")


def test_an_empty_pass_between_epochs_passes_with_a_note():
    result = resumed(resuming(extra=lambda at: [events.EmptyPass()] * bool(at.resume)), epochs=2)
    assert result.passed(NAME)
    assert "would lose that epoch" in result.notes


@pytest.mark.parametrize(
    ("pipeline", "reason"),
    [
        (Pipeline(), "nothing has state_dict and load_state_dict"),
        (resuming(), "no resumed run ended"),
        (Pipeline(built={"kind": "loop"}, extra=lambda at: [events.ResumeAware()]), "no resumed run ended"),
    ],
)
def test_without_a_resumed_run_nothing_is_checked(pipeline, reason):
    assert checked("resume", pipeline, run()).why_unchecked(NAME) == reason


@pytest.mark.parametrize(
    ("order", "damage"),
    [
        (ALL[:4] + ALL[5:], "loses 1 sample"),
        (ALL[:5] + ALL, "repeats 5 samples"),
        (ALL[:4] + ALL[:2] + ALL[6:], "loses 2 samples and repeats 2 samples"),
        (ALL[:4] + ALL[:3:-1], "comes in another order"),
    ],
)
def test_lost_repeated_and_reordered_samples_are_told_apart(order, damage):
    fact = resumed(resuming(order)).only(NAME)
    assert fact.message == f"Resumed after 2 batches of epoch 0, epoch 0 {damage}."
    assert (fact.witness[:2], scenarios_of(fact)) == (
        ["rank 0, epoch 0, batch 2, field 'id'", "  unbroken: 4 5"],
        [run(resume=MIDDLE), run()],
    )


def test_other_augmentation_alone_is_a_warning_but_other_content_without_draws_an_error():
    resumed(resuming(noise=FORGOTTEN_NOISE)).only(NAME, "the same samples with other random augmentation", "warning")
    resumed(resuming(fields=lambda at, value: {"x": bool(at.resume)})).only(NAME, "has other content")


@pytest.mark.parametrize(("draws", "severity"), [(2, "error"), (3, "warning")])
def test_a_loop_augments_if_it_draws_more_than_a_seed_and_a_shuffle(draws, severity):
    pipeline = resuming(fields=lambda at, value: {"x": bool(at.resume)})
    pipeline.extra = lambda at: [events.RankDraws([]) for _ in range(draws)]
    resumed(pipeline).only(NAME, severity=severity)


def test_nameless_random_samples_are_lost_only_as_far_as_their_number_shows():
    random = {"stream": True, "fields": lambda at, value: {}}
    random["noise"] = [Noise(lambda at, value: (bool(at.resume), at.epoch))]
    resumed(resuming(**random), epochs=2).only(NAME, "other random augmentation", "warning")
    resumed(resuming(ALL[2:], **random), epochs=2).only(NAME, "loses 2 samples.")
    resumed(resuming(ALL[:2] + ALL, **random), epochs=2).only(NAME, "repeats 2 samples.")
    resumed(resuming(ALL[2:], visible=False, **random), epochs=2).only(NAME, "loses 1 batch.")


def test_a_loss_in_a_later_epoch_outweighs_other_augmentation_in_an_earlier_one():
    pipeline = Pipeline(lambda at, values: values[at.epoch * bool(at.resume) :], noise=FORGOTTEN_NOISE)
    resumed(pipeline, (Position(0, BETWEEN_EPOCHS),), epochs=2).only(NAME, "Resumed after epoch 0, epoch 1 loses")


def test_a_prefix_that_runs_further_has_repeated_nothing():
    resumed(resuming(ALL[:4] + ALL[6:]), max_batches=4).only(NAME, "loses 2 samples.")
    resumed(resuming(ALL[:4] + ALL), max_batches=4).only(NAME, "epoch 0 repeats 4 samples")
    resumed(resuming(ALL[:4] + ALL[8:]), max_batches=3).only(NAME, "goes on with other samples")


def test_a_librarys_state_only_warns():
    assert resumed(resuming(ALL[1:], "library")).only(NAME, severity="warning")


def test_a_pipeline_that_never_repeats_is_not_blamed_on_the_resume():
    assert "a plain rerun" in resumed(resuming(ALL[1:], shuffle=lambda at: at.attempt)).why_unchecked(NAME)


def test_on_other_counts_the_order_and_a_tail_may_change():
    assert resumed(resuming(ALL[:2:-1]), on=(1, 0), ranks=2).passed(NAME)
    fact = resumed(resuming(ALL[4:]), on=(1, 3), ranks=2).only(NAME)
    assert fact.message.startswith(
        "Resumed on 1 rank and 3 workers after 2 batches of epoch 0, epoch 0 loses 4 samples"
    )
    assert fact.witness == ["never delivered: 0, 1, 2, 3"]


def test_on_other_counts_a_prefix_shows_what_it_has_gone_past_and_proves_nothing():
    def long(skipped):
        order = [*range(4), *range(4 + skipped, 400)]
        return resumed(resuming(order, size=400), on=(2, 0), max_batches=20)

    long(8).only(NAME, "loses 8 samples")
    assert "only a prefix" in long(0).why_unchecked(NAME)


def test_a_resume_in_the_first_epoch_does_not_vouch_for_the_later_ones_of_a_long_stream():
    pipeline = resuming(length=lambda at, batches: batches)
    assert "no later epoch" in resumed(pipeline, epochs=2, max_batches=4).why_unchecked(NAME)
    assert resumed(pipeline, (Position(1, 2),), epochs=2, max_batches=4).passed(NAME)


@pytest.mark.parametrize(("then", "is_right"), [(1, True), (0, False)], ids=["the next epoch", "the same again"])
def test_a_loader_that_is_restored_at_the_end_of_an_epoch_may_go_straight_on(then, is_right):
    def share(at, values):
        return shuffled(values, at.epoch) + (shuffled(values, then) if at.resume and at.epoch == 0 else [])

    assert resumed(Pipeline(share, built={"state": "own"}), (Position(0, 6),), epochs=2).passed(NAME) == is_right


@pytest.mark.parametrize(
    ("order", "scenario", "words"),
    [
        (ALL[:4] + ALL[6:], {"workers": 2}, "prefetched"),
        (ALL[:4] + ALL[6:], {}, "held in buffers"),
        (ALL[:4] + ALL[2:], {}, "position within the epoch"),
        (ALL[:4] + ALL[:3:-1], {}, "the epoch and the seed"),
    ],
)
def test_the_fix_fits_what_went_wrong(order, scenario, words):
    assert words in resumed(resuming(order), **scenario).only(NAME).fix


@pytest.mark.parametrize(("resumes", "words"), [(1, "position within the epoch"), (2, "go on counting")])
def test_a_second_resume_is_blamed_only_if_no_single_one_fails(resumes, words):
    def share(at, values):
        return ALL[:4] + ALL[2:] if len(at.resume or ()) >= resumes else values

    fact = resumed(Pipeline(share, built={"state": "own"}), (Position(0, 1), Position(0, 2))).only(NAME)
    assert (len(fact.runs[0].scenario.resume_points), words in fact.fix) == (resumes, True)


def test_a_loader_that_restores_its_own_epoch_is_not_blamed_for_being_told_one():
    def share(at, values):
        return shuffled(values, bool(at.resume) and not at.state_has_epoch)

    assert resumed(Pipeline(share, built={"state": "own", "has_set_epoch": True})).passed(NAME)
    resumed(Pipeline(share, built={"state": "own"})).only(NAME)
