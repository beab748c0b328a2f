import os
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_helpers import FORK, PATIENCE, draw, global_states, samples

from repro_loader.reference import SlotGenerators
from repro_loader.reference.broken import OneSharedState, SharedQueueLoader


class Tasks:
    def __init__(self, generators, count, barrier=None):
        self.generators, self.count, self.barrier = generators, count, barrier

    def __len__(self):
        return self.count

    def __getitem__(self, task):
        with self.generators.use(task):
            if self.barrier:
                self.barrier.wait(PATIENCE)
            return task, draw()


def run(tasks, workers=0):
    context = FORK if workers else None
    return dict(
        samples(SharedQueueLoader(tasks, num_workers=workers, collate_fn=list, multiprocessing_context=context))
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(slots=st.integers(1, 4), data=st.data())
def test_draws_do_not_depend_on_how_slots_are_interleaved(slots, data):
    expected = run(Tasks(SlotGenerators(slots), 3 * slots))
    tasks, turns = Tasks(SlotGenerators(slots), 3 * slots), [0] * slots
    before = global_states()
    for slot in data.draw(st.permutations(list(range(slots)) * 3)):
        task = turns[slot] * slots + slot
        turns[slot] += 1
        assert tasks[task] == (task, expected[task])
    assert global_states() == before


@pytest.mark.parametrize("slots", [1, 8])
def test_a_pool_draws_what_one_process_does(slots):
    generators = SlotGenerators(slots)
    pooled = run(Tasks(generators, 40), workers=3)
    generators.set_epoch(0)
    assert run(Tasks(generators, 40)) == pooled


def test_tasks_that_overlap_draw_differently():
    assert len(set(run(Tasks(SlotGenerators(2), 2, FORK.Barrier(2)), workers=2).values())) == 2


def test_the_broken_twin_gives_tasks_that_overlap_the_same_numbers():
    assert len(set(run(Tasks(OneSharedState(), 2, FORK.Barrier(2)), workers=2).values())) == 1
    assert len(set(run(Tasks(OneSharedState(), 2)).values())) == 2


def test_seeds_ranks_epochs_and_turns_are_separate():
    noises = []
    for generators in (SlotGenerators(2), SlotGenerators(2, seed=1), SlotGenerators(2, rank=1)):
        for epoch in range(2):
            generators.set_epoch(epoch)
            noises += run(Tasks(generators, 4)).values()
    assert len(set(noises)) == 24


def test_a_task_that_fails_passes_the_slot_on():
    generators = SlotGenerators(1, timeout=0)
    with pytest.raises(KeyError), generators.use(0):
        raise KeyError
    assert Tasks(generators, 2)[1][0] == 1


def test_a_killed_task_times_its_successor_out():
    generators = SlotGenerators(2, timeout=0.05)

    def die_in_task():
        with generators.use(1):
            os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=die_in_task)
    process.start()
    process.join()
    with pytest.raises(TimeoutError, match=r"task 3 waited .* for task 1"):
        Tasks(generators, 4)[3]


def test_a_second_pass_needs_set_epoch():
    tasks = Tasks(SlotGenerators(2), 4)
    run(tasks)
    with pytest.raises(ValueError, match="task=0 has already run in this epoch; call set_epoch"):
        run(tasks)
