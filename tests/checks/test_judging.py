"""Checks and the verdict, on traces that are made by hand."""

import itertools

import pytest

from repro_loader.checks import families
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.statements import Fact, Passed, Unchecked
from repro_loader.checks.verdict import decide
from repro_loader.scenario.names import FAMILY_OF
from repro_loader.scenario.options import Options
from repro_loader.scenario.scenario import Scenario
from repro_loader.trace import events
from repro_loader.trace.trace import Trace

ALL = list(range(12))


def run(*shares, size=12, indexed=True, batch=2, **scenario):
    """A one-epoch run in which each rank delivers its share."""
    happened = []
    for rank, share in enumerate(shares):
        happened.append(events.EpochStart(0, rank=rank))
        layout = {"size": size, "parts": [size]} if indexed else {"stream": True}
        happened.append(events.Loader(batch_size=batch, rank=rank, **layout))
        for start in range(0, len(share), batch):
            values = share[start : start + batch]
            samples = [events.Sample(value if indexed else None, {"": str(value)}, {}) for value in values]
            happened.append(events.Fetch(str(values), samples, start, rank=rank))
            happened.append(events.Batch(0, str(values), rank=rank))
        happened.append(events.EpochEnd(0, rank=rank))
    return trace(happened, ranks=len(shares), **scenario)


def trace(happened, **scenario):
    for time, event in enumerate(happened, 1):
        event.time = time
    return Trace(Scenario(epochs=1, **scenario), [*happened, events.Finished()])


def verdict(family, *traces, **options):
    parsed = Options.parse({"seeding": "same", **options})
    return decide(families.judge(Evidence(parsed, traces), [family]), parsed, FAMILY_OF)


def names(result):
    return {each.fact.name: each.severity for each in result.findings}


EXACT = (ALL[::2], ALL[1::2])
PADDED = ([*ALL[::2], 1], [*ALL[1::2], 0])
DROPPED = (ALL[:10:2], ALL[1:10:2])
HALF = (ALL[::4], ALL[1::4])
MIXED_UP = (ALL[:6], ALL[5:11])
COPIES = (ALL[:6], ALL[:6])


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        (EXACT, {}),
        (PADDED, dict.fromkeys(("exact", "dropped"), "shard-overlap")),
        (DROPPED, dict.fromkeys(("exact", "padded"), "missing-samples")),
        (HALF, dict.fromkeys(("auto", "exact", "padded", "dropped"), "missing-samples")),
        (MIXED_UP, {**dict.fromkeys(("auto", "exact", "dropped"), "shard-overlap"), "padded": "missing-samples"}),
        (COPIES, dict.fromkeys(("auto", "exact", "padded", "dropped", "any"), "shard-overlap")),
    ],
)
def test_each_policy_allows_what_it_says(shares, expected, indexed):
    for policy in ("auto", "exact", "padded", "dropped", "any"):
        result = verdict("coverage", run(ALL, indexed=indexed), run(*shares, indexed=indexed), coverage=policy)
        assert list(names(result)) == ([expected[policy]] if policy in expected else []), policy


def test_the_witness_says_which_samples_and_who():
    witness = verdict("coverage", run(ALL), run(*MIXED_UP)).findings[0].fact.witness
    assert witness == ["sample 5 came from rank 0 (batch 2), rank 1 (batch 0)", "never delivered: 11"]


def test_a_tail_is_less_than_one_global_batch():
    assert names(verdict("coverage", run(ALL), run(ALL[:4], ALL[4:8]))) == {"missing-samples": "error"}
    assert names(verdict("coverage", run(ALL), run(ALL[:5], ALL[5:9] + ALL[9:10]))) == {}


def test_a_single_gpu_pipeline_is_not_checked_unless_ranks_are_asked_for():
    runs = run(ALL), run(ALL, ALL)
    assert verdict("coverage", *runs).checks["shard-overlap"][0] == "not-checked"
    assert names(verdict("coverage", *runs, ranks="1,2")) == {"shard-overlap": "error"}


def test_replacement_in_the_smallest_run_means_any():
    draws = [0, 0, 1, 5, 5, 5, 7, 2, 2, 9, 0, 1]
    assert names(verdict("coverage", run(draws), run(draws[:6], draws[6:]))) == {}


def test_equal_samples_are_a_multiset():
    words = ["yes", "no"] * 6
    whole = run(words, indexed=False)
    assert names(verdict("coverage", whole, run(words[::2], words[1::2], indexed=False))) == {}
    assert names(verdict("coverage", whole, run(words[::2], words[::2], indexed=False))) == {"shard-overlap": "error"}


def test_uneven_ranks_only_warn_under_exact_coverage():
    runs = run(ALL), run(ALL[:8], ALL[8:])
    assert names(verdict("coverage", *runs)) == {"uneven-ranks": "error"}
    assert names(verdict("coverage", *runs, coverage="exact")) == {"uneven-ranks": "warning"}


def test_a_fault_that_needs_one_seeding_warns_unless_the_user_chose_it():
    runs = run(ALL), run(*EXACT), run(*MIXED_UP, seeding="per-rank")
    assert names(verdict("coverage", *runs, seeding=None)) == {"shard-overlap": "warning"}
    assert names(verdict("coverage", *runs, seeding="per-rank")) == {"shard-overlap": "error"}


def wait(worker, wanted, *held):
    return events.LockWait(events.LockUse(wanted, wanted), [events.LockUse(n, n) for n in held], worker=worker)


@pytest.mark.parametrize(
    ("waits", "inverted"),
    [
        ([(0, "b", "a"), (1, "b", "a")], False),
        ([(0, "b", "a"), (1, "a", "b")], True),
        ([(0, "b", "a"), (1, "c", "b"), (2, "a", "c")], True),
        ([(0, "b", "gate", "a"), (1, "a", "gate", "b")], False),
        ([(None, "b", "a"), (None, "a", "b")], False),
    ],
)
def test_lock_order(waits, inverted):
    assert ("lock-order" in names(verdict("locks", trace([wait(*each) for each in waits], workers=3)))) == inverted


@pytest.mark.parametrize(
    ("locks", "second_entry", "expected"),
    [
        ("aa", 200, {}),
        ("ab", 200, {"lock-not-shared": "error"}),
        (["a", ""], 200, {"lock-not-shared": "error"}),
        (["", ""], 200, {"lock-not-shared": "warning"}),
        (["", ""], 199, {"lock-overlap": "error"}),
    ],
)
def test_sections(locks, second_entry, expected):
    visits = [
        events.SectionVisit("s", entered, entered + 100, [events.LockUse(n, n) for n in held], worker=worker)
        for worker, entered, held in zip(itertools.count(), (100, second_entry), locks)
    ]
    assert names(verdict("locks", trace([events.EpochStart(0), *visits], workers=2))) == expected


def decided(*statements, **options):
    return decide(statements, Options.parse(options), FAMILY_OF)


def fact(name, circumstance="", **scenario):
    return Fact(name, "", [trace([], **scenario)], circumstance=circumstance)


def test_one_cause_gives_one_finding_from_its_smallest_run():
    result = decided(fact("shard-overlap", ranks=3), fact("shard-overlap", ranks=2), fact("wrong-length"))
    assert [(each.fact.name, each.fact.runs[0].scenario.ranks) for each in result.findings] == [("shard-overlap", 2)]
    assert result.checks["wrong-length"] == ("failed", "a consequence of shard-overlap")


def test_an_error_is_folded_neither_into_a_warning_nor_into_an_allowed_finding():
    assert names(decided(fact("shard-overlap", "needs-same-seeding"), fact("wrong-length")))["wrong-length"] == "error"
    allowed = decided(fact("shard-overlap"), fact("wrong-length"), allow="shard-overlap")
    assert names(allowed) == {"wrong-length": "error"}
    assert [each.fact.name for each in allowed.allowed] == ["shard-overlap"]


def test_unpicklable_does_not_hide_a_crash_under_fork():
    assert list(names(decided(fact("unpicklable"), fact("crash", start="spawn")))) == ["unpicklable"]
    assert list(names(decided(fact("unpicklable"), fact("crash")))) == ["unpicklable", "crash"]


def test_the_textbook_recipe_is_one_note_unless_strict():
    facts = fact("worker-count-dependent", "textbook"), fact("duplicate-randomness", "textbook")
    assert (names(decided(*facts)), len(decided(*facts).notes)) == ({}, 1)
    assert names(decided(*facts, strict=True))["duplicate-randomness"] == "error"


def test_a_check_that_could_not_look_everywhere_has_not_passed():
    checks = decided(Passed("leak"), Unchecked("leak", "why"), Passed("hang")).checks
    assert (checks["leak"], checks["hang"][0], checks["crash"][0]) == (("not-checked", "why"), "passed", "not-checked")
