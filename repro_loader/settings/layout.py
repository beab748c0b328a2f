"""Where the ranks of a run stand: on which node, and in which group of replicas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from repro_loader.settings.scenario import Scenario


@dataclass(frozen=True)
class Layout:
    """Ranks fill one node after another, as under `torchrun`. Each has the device of its local rank."""

    nodes: int
    groups: Sequence[int]  # for each rank, its data-parallel group; the ranks of a group get the same batches

    @classmethod
    def of(cls, scenario: Scenario, groups: Sequence[int] = ()) -> Layout:
        """Without `groups`, each rank is a group of its own."""
        return cls(scenario.nodes_in_use, groups or range(scenario.ranks))

    @property
    def ranks(self) -> int:
        return len(self.groups)

    @property
    def ranks_per_node(self) -> int:
        return self.ranks // self.nodes

    @cached_property
    def first_ranks(self) -> list[int]:
        """The first rank of each group. Together they deliver an epoch."""
        firsts: dict[int, int] = {}
        for rank, group in enumerate(self.groups):
            firsts.setdefault(group, rank)
        return [firsts[group] for group in sorted(firsts)]

    @property
    def data_ranks(self) -> int:
        return len(self.first_ranks)

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def local_rank(self, rank: int) -> int:
        return rank % self.ranks_per_node

    def variables(self, rank: int) -> dict[str, str]:
        """Return the environment variables by which `torchrun` tells a rank its place."""
        numbers = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "WORLD_SIZE": self.ranks,
            "ROLE_WORLD_SIZE": self.ranks,
            "LOCAL_RANK": self.local_rank(rank),
            "LOCAL_WORLD_SIZE": self.ranks_per_node,
            "GROUP_RANK": self.node_of(rank),
            "GROUP_WORLD_SIZE": self.nodes,
        }
        return {name: str(number) for name, number in numbers.items()}
