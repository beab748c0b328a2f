"""Work out which ranks of a script must get the same batches, from how it has spread its model over them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from repro_loader.history.events import DataParallel, Event, ModelParallel


def groups_in(events: Sequence[Event], ranks: int) -> list[int]:
    """Return each rank's group of replicas, or nothing if the events show none."""
    if parts := [event.ranks for event in events if isinstance(event, ModelParallel)]:
        firsts = [min(members) for members in _connected(parts, ranks)]
        return [sorted(set(firsts)).index(first) for first in firsts]
    # Where several sets of ranks each average their own gradients, each has another part of the model.
    averaging = [event.ranks or range(ranks) for event in events if isinstance(event, DataParallel)]
    sets = _connected(averaging, ranks) if averaging else []
    are_alike = len({len(members) for members in sets}) == 1 and 1 < len(sets[0]) < ranks
    return [sorted(members).index(rank) for rank, members in enumerate(sets)] if are_alike else []


def _connected(sets: Iterable[Iterable[int]], ranks: int) -> list[set[int]]:
    """Return for each rank all those that the sets join it to."""
    joined = [{rank} for rank in range(ranks)]
    for members in sets:
        union = set().union(*(joined[rank] for rank in members if rank < ranks))
        for rank in union:
            joined[rank] = union
    return joined
