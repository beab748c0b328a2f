"""A script that is restarted must go on as it did after its checkpoint."""

from dataclasses import dataclass, field

import pytest
from simulator import Outcome, Pipeline, run, trace

from repro_loader.checks.evidence import Evidence
from repro_loader.checks.resume import restarts as restart
from repro_loader.history import events
from repro_loader.settings.options import Options

NAME = "resume-mismatch"
UNBROKEN = run(watch_checkpoints=True)


@dataclass
class Script:
    """It has twelve batches of two samples, and by default saves after the fourth."""

    after: object = range(4, 12)  # the batches that come after the restart, or the failure that does
    saves: dict = field(default_factory=lambda: {4: "last.pt"})  # by the number of batches before
    loads: tuple = ()
    noise: tuple = ("", "")  # what augments the restarted run, before and after the stop

    def run(self, scenario):
        if not scenario.resume_points:
            return trace(self._leg(0, range(12), ""), scenario)
        before = self._leg(0, range(scenario.resume_points[0].batch), self.noise[0])
        after = [self.after] if isinstance(self.after, events.Failure) else self._leg(1, self.after, self.noise[1])
        return trace([*before, events.Restarted(), *map(events.Loaded, self.loads), *after], scenario)

    def _leg(self, epoch, batches, noise):
        values = [2 * batch + place for batch in batches for place in (0, 1)]
        pipeline = Pipeline(lambda at, _: values, 24, fields=lambda at, value: {"id": value, "x": f"{value}{noise}"})
        happened, count = [], 0
        for event in pipeline._epoch(run(), 0, epoch):
            happened.append(event)
            if isinstance(event, events.Batch):
                count += 1
                happened.append(events.Step(True))
                if count in self.saves and not epoch:
                    happened.append(events.Saved(self.saves[count]))
        return happened


def restarted(script, scenarios=(UNBROKEN,), follows_up=True, restart_args=()):
    evidence = Evidence(Options(restart_args=restart_args), [script.run(each) for each in (run(), *scenarios)])
    statements = list(restart.CHECK_OF_SCRIPTS.judge(evidence))
    if follows_up:
        evidence.add([script.run(each) for each in evidence.wanted])
        statements = list(restart.CHECK_OF_SCRIPTS.judge(evidence))
    return Outcome(statements)


def test_going_on_from_the_checkpoint_passes():
    assert restarted(Script()).passed(NAME)


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (range(12), "goes on with batch 0, so it repeats 4 batches"),
        (range(6, 12), "goes on with batch 6, so it skips 2 batches"),
        ([4, 5, 0], "gets 2 batches as before, and then other ones"),
        ([20], "batches that the unbroken run does not have"),
        ([], "gets no further batch"),
        (events.Failure("iterate", "KeyError: 'step'"), "fails when it is restarted: KeyError"),
    ],
)
def test_anything_else_is_named(after, words):
    restarted(Script(after)).only(NAME, words)


@pytest.mark.parametrize(
    ("second_file", "loads", "may_go_back"),
    [
        ("first.pt", (), False),
        ("first.pt", ("first.pt",), False),
        ("second.pt", ("second.pt",), False),
        ("second.pt", ("first.pt",), True),
        ("second.pt", ("a file that was renamed",), True),
    ],
)
def test_an_earlier_checkpoint_counts_only_if_the_script_may_have_loaded_it(second_file, loads, may_go_back):
    saves = {4: "first.pt", 5: second_file}
    assert restarted(Script(range(5, 12), saves, loads)).passed(NAME)
    assert restarted(Script(range(4, 12), saves, loads)).found == ({} if may_go_back else {NAME: "error"})


def test_other_augmentation_alone_is_a_warning():
    restarted(Script(noise=("", "other"))).only(NAME, "other random augmentation", "warning")


@pytest.mark.parametrize(
    ("script", "options", "reason"),
    [
        (Script(), {"scenarios": (), "restart_args": None}, "--restart-args was not given"),
        (Script(), {"scenarios": ()}, "it was not restarted"),
        (Script(), {"follows_up": False}, "it was not restarted"),
        (Script(saves={}), {}, "have it save more often"),
        (Script(noise=("other", "")), {}, "differ even before the restart"),
        (Script(events.Failure("build", "no", kind="skip")), {}, "the restarted run did not end"),
    ],
)
def test_what_could_not_be_compared_is_not_checked(script, options, reason):
    assert reason in restarted(script, **options).why_unchecked(NAME)
