"""Loading must leave the global generators of a group's ranks alike."""

import pytest
from simulator import Pipeline, checked, run

from repro_loader.history import events

NAME = "replica-mismatch"


def grouped(before, after, **others):
    """The two functions give a rank's state at the start and at the end."""

    def states(at):
        return [events.GlobalStates({"global torch": str(each(at.rank))}) for each in (before, after)]

    pipeline = Pipeline(lambda at, values: values[at.rank // 2 :: at.ranks // 2], extra=states, **others)
    return checked("coverage", pipeline, run(2), run(4), replicas=2, ranks=(2, 4))


def test_generators_that_loading_moves_apart_warn():
    fact = grouped(lambda rank: 0, lambda rank: rank == 3).only(NAME, "ranks 2 and 3 of one group", "warning")
    assert fact.witness == ["global torch: equal when training begins, and different in epoch 0"]


@pytest.mark.parametrize(("before", "after"), [(lambda rank: 0, lambda rank: rank // 2), (str, str)])
def test_other_groups_and_ranks_that_were_seeded_apart_may_differ(before, after):
    assert grouped(before, after).passed(NAME)


def test_the_parts_of_a_model_may_draw_different_amounts():
    assert grouped(lambda rank: 0, str, built={"kind": "script"}).passed(NAME)
