"""The whole grid of reference pieces, loops, events and workers. Arguments are patterns that a cell must match."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from importlib.metadata import version

from .grid.cells import LOOPS, PIECES, all_cells
from .grid.running import REFUSED, RIGHT, WRONG, judge


def main() -> int:
    cells = [cell for cell in all_cells() if all(re.search(pattern, str(cell)) for pattern in sys.argv[1:])]
    print(", ".join(f"{name} {version(name)}" for name in ("lightning", "accelerate", "transformers", "torchdata")))
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    # A fork costs more once a framework has been imported, so the loops that need none come first.
    for cell in sorted(cells, key=lambda cell: LOOPS.index(cell.loop)):
        outcome = judge(cell)
        counts[cell.piece, cell.loop][outcome.verdict] += 1
        if outcome.verdict != RIGHT:
            print(f"{outcome.verdict}: {cell}: {outcome.detail}", flush=True)
    print(f"\n| Right / refused | {' | '.join(LOOPS)} |\n{'|---' * (len(LOOPS) + 1)}|")
    for piece in PIECES:
        row = (counts[piece, loop] for loop in LOOPS)
        print(f"| {piece} | {' | '.join(f'{each[RIGHT]} / {each[REFUSED]}' if each else '' for each in row)} |")
    total = sum(counts.values(), Counter[str]())
    print(f"\n{len(cells)} cells: {total[RIGHT]} right, {total[REFUSED]} refused, {total[WRONG]} wrong")
    return 1 if total[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
