"""Verdicts on generated pipelines, against what each truly loses and repeats."""

from types import SimpleNamespace

from hypothesis import example, given, settings
from hypothesis import strategies as st
from simulator import checked, run

from benchmarks.generated import oracle
from benchmarks.generated.histories import history_of
from benchmarks.generated.recipes import Recipe, recipes
from repro_loader.history.trace import Trace
from repro_loader.settings.perturbations import Position

COUNTS = st.sampled_from([(2, 0), (3, 0), (1, 2), (2, 2)])


def graded(recipe, counts, batches):
    pipeline = SimpleNamespace(run=lambda scenario, replicas: Trace(history_of(recipe, scenario)))
    runs = [run(*each, max_batches=batches, sweep=True) for each in ((1, 0), counts)]
    options = {"ranks": (1, counts[0]), "seeding": "same"}
    results = checked("coverage", pipeline, *runs, **options).verdict.checks
    if recipe.resumes:
        resumed = run(max_batches=batches, resume=(Position(0, 2),))
        results["resume-mismatch"] = checked("resume", pipeline, runs[0], resumed).verdict.checks["resume-mismatch"]
    statuses = {name: result.status for name, result in results.items()}
    return statuses, oracle.grades(recipe, [counts], statuses, {name: each.part for name, each in results.items()})


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@example(Recipe("endless", 25, True, True, "blocks", "drop", True, "padded", 3, False, "split-twice"), (2, 0), 30)
@example(Recipe("endless", 25, True, True, "blocks", "pad", False, "ragged", 2, True, "seed-per-rank"), (2, 0), 30)
@example(Recipe("endless", 61, False, False, "blocks", "drop", False, "time-first", 8, False, "late-loss"), (2, 0), 30)
@example(Recipe("endless", 24, True, False, "blocks", "pad", False, "padded", 1, False, "late-overlap"), (2, 0), 30)
@given(recipes(), COUNTS, st.sampled_from([4, 12, 30]))
def test_no_fault_passes_and_no_correct_pipeline_fails_however_much_is_read(recipe, counts, shorter):
    (in_part, grades_in_part), (further, grades) = (graded(recipe, counts, batches) for batches in (shorter, 70))
    assert not {*grades.values(), *grades_in_part.values()} & {*oracle.WRONG}, (grades_in_part, grades)
    assert not [name for name in grades if (further[name], in_part[name]) == ("failed", "passed")]
