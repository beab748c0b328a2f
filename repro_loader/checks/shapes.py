"""The rank and worker counts that a pipeline has run with, from which each check plans its variations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from repro_loader.checks.evidence import Evidence
from repro_loader.history.trace import Trace
from repro_loader.settings.perturbations import Delays, Experiment, FollowSamples, Perturbation
from repro_loader.settings.profiles import PROFILES
from repro_loader.settings.scenario import Extent, Scenario

_NODES = 2
# With one rank on each node, the local rank is always 0. With two, a sum of node and local rank goes wrong as well.
_RANKS_ON_A_NODE = (1, 2)


@dataclass
class Shapes:
    evidence: Evidence
    working: list[Trace]  # one for each pair of counts that ran, the smallest first, with epochs read as far as any are
    starts: Sequence[str]
    brief_extent: Extent  # for a run that is only compared with another
    costly: bool = False

    def __post_init__(self) -> None:
        self.options = self.evidence.options
        self.profile = PROFILES[self.options.profile]
        self.small, self.wide = self.working[0], self.distributed(workers=2)
        self.with_workers = [trace for trace in self.working if trace.workers]

    def distributed(self, workers: int) -> Trace:
        """Return the smallest run that has several ranks and this many workers, or the nearest to that."""
        return max(
            self.working,
            key=lambda trace: (
                min(trace.scenario.workers, workers),
                trace.is_distributed,
                -trace.scenario.workers if trace.is_distributed else 0,
            ),
        )

    def brief(self, trace: Trace, *perturbations: Perturbation | None, **changes: object) -> Scenario:
        return trace.scenario.but(**{"extent": self.brief_extent, **changes}).plus(*perturbations)

    def glimpse(self, trace: Trace, batches: int, experiment: Experiment) -> Scenario:
        """Return a run of a few batches, for an experiment that looks at single ones."""
        length = self.brief_extent.max_batches
        # The ranks of a user's loop may wait for each other in ways that only its own end resolves.
        must_end = trace.built.kind == "loop" and trace.scenario.ranks > 1 and not trace.truncated
        return self.brief(trace, experiment, epochs=1, extent=Extent(length if must_end else min(length, batches)))

    def following_samples(self) -> Scenario:
        return self.glimpse(self.small, self.brief_extent.max_batches, FollowSamples())

    def other_start_methods(self) -> Iterator[Scenario]:
        has_own_pool = self.small.workers is None and self.small.built.kind != "sampler"
        epochs = self.small.scenario.epochs if self.profile.every_resume_point or self.options.start else 1
        for start in self.starts[1:] if self.with_workers or has_own_pool else ():
            yield self.brief(self.distributed(workers=1), start=start, epochs=epochs)

    def delayed(self) -> Iterator[Scenario]:
        chosen, fewest_ranks = self.options.delays, self.small.scenario.ranks
        candidates = [trace for trace in self.working if trace.scenario.workers] or self.working
        most_workers = max(candidates, key=lambda run: (run.scenario.ranks == fewest_ranks, run.scenario.workers))
        several_ranks = self.wide if self.profile.thorough else self.distributed(workers=0)
        for variant in range(self.profile.delay_variants):
            if chosen in ("jitter", "all"):
                yield self.brief(self.wide, Delays("jitter", variant))
            if chosen in ("stalls", "all"):
                yield self.brief(most_workers if chosen == "all" else self.wide, Delays("stall-worker", variant))
                if several_ranks.scenario.ranks > 1:
                    yield self.brief(several_ranks, Delays("stall-rank", variant))

    def on_nodes(self) -> list[Scenario]:
        """Return runs on two nodes, unless the user has chosen the nodes of every run."""
        several = self.distributed(workers=0)
        if self.options.nodes or not self.profile.thorough or not several.is_distributed:
            return []
        usual = (
            []
            if callable(self.options.replicas)
            else [_NODES * n * self.options.fewest_ranks for n in _RANKS_ON_A_NODE]
        )
        counts = [ranks for ranks in sorted(self.options.ranks or usual) if ranks % _NODES == 0]
        runs = [several.scenario.but(ranks=ranks, nodes=_NODES) for ranks in counts[: len(_RANKS_ON_A_NODE)]]
        return runs[-1:] if self.costly else runs
