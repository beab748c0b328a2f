"""A seeded sample of the grid, all of which is `python -m benchmarks reference_grid`."""

import random

import pytest

from benchmarks.grid import cells, model
from benchmarks.grid.loops import LOOPS
from benchmarks.grid.running import REFUSED, RIGHT, judge


def sample():
    """Return one cell for each loop and event."""
    generator, groups = random.Random(0), {}
    for cell in cells.all_cells():
        groups.setdefault((cell.loop, cell.event), []).append(cell)
    chosen = [generator.choice(groups[key]) for key in sorted(groups)]
    marks = {False: [pytest.mark.slow], True: []}
    return [pytest.param(cell, id=str(cell), marks=marks[cell.loop in ("plain loop", "torchdata")]) for cell in chosen]


@pytest.mark.parametrize("cell", sample())
def test_a_cell_is_right_or_refused(cell):
    for module in LOOPS[cell.loop][1]:
        pytest.importorskip(module)
    outcome = judge(cell)
    assert outcome.verdict == (REFUSED if model.may_be_refused(cell) else RIGHT), outcome.detail


@pytest.mark.parametrize(
    ("epochs", "kept", "fault"),
    [
        ((0, 1, 2), slice(None), None),
        ((0, 1, 1), slice(None), "a draw came twice"),
        ((0, 1, 3), slice(None), "not those of the epoch"),
        ((0, 1, 2), slice(1, None), "does not have 16 samples"),
    ],
)
def test_the_model_notices_a_fault(epochs, kept, fault, tmp_path):
    cell = cells.Cell("DistributedSampler", "plain loop", cells.EVALUATION, "0")
    steps = [
        (number, [sample], [noise])
        for number, epoch in enumerate(epochs)
        for sample, noise in model.plain_epoch(cell.piece, epoch, tmp_path).items()
    ]
    found = " ".join(model.faults(cell, [[steps[kept]]], tmp_path, was_refused=False))
    assert fault in found if fault else not found
