"""The one loop of running and judging, whoever makes the runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

from repro_loader.checks.check import Check
from repro_loader.checks.evidence import Evidence
from repro_loader.checks.judging import judge
from repro_loader.checks.outcomes import Note, Statement, Violated
from repro_loader.history.trace import Trace
from repro_loader.search.budget import within_budget
from repro_loader.search.grouping import Group
from repro_loader.settings.names import FAMILY_OF
from repro_loader.settings.perturbations import Join, Perturbation
from repro_loader.settings.scenario import Scenario

Step = Sequence[Scenario | Group]
# A plan gives one list of runs after another. It may look at the evidence so far before it gives the next.
Plan = Iterable[Step]


class Runs(Protocol):
    """Forked ranks, virtual ranks, or a process group that someone else has launched."""

    @property
    def hung(self) -> bool:
        """Whether a run has hung, after which no more are made."""

    @property
    def unstarted(self) -> Sequence[Scenario]:
        """The runs that the budget had no time for."""

    def run(self, scenarios: Iterable[Scenario]) -> list[Trace]:
        """Return a trace for each scenario that can be run."""


def gather(runs: Runs, evidence: Evidence, checks: Sequence[Check], plan: Plan) -> list[Statement]:
    """Make the planned runs, and then whatever the checks ask for, until they ask for nothing."""
    work, confirmed = _Work(runs, evidence, checks), list[Statement]()
    for step in plan:
        work.make(step)
        # Under a budget, confirming what has been seen comes before looking further.
        if evidence.options.budget and evidence.plain and not runs.unstarted:
            statements = work.settle()
            confirmed = confirmed if runs.unstarted else statements
    statements = work.settle()
    if runs.unstarted:
        return within_budget(statements, confirmed, evidence, checks, runs.unstarted)
    return [*statements, Note("The hang ended the matrix; some scenarios did not run.")] if runs.hung else statements


class _Work:
    def __init__(self, runs: Runs, evidence: Evidence, checks: Sequence[Check]) -> None:
        self._runs, self._evidence, self._checks = runs, evidence, checks
        self._standing: dict[Scenario, Group] = {}  # the groups that so far answer for their members
        self._postponed: list[Scenario] = []  # members of withdrawn groups, the likeliest cause first

    def make(self, step: Step) -> None:
        scenarios = dict.fromkeys(each.scenario if isinstance(each, Group) else each for each in step)
        todo = [scenario for scenario in scenarios if not self._evidence.was_attempted(scenario)]
        traces = self._runs.run(todo) if todo else []
        self._evidence.add(traces, asked_for=[each for each in todo if each not in self._runs.unstarted])
        groups = [each for each in step if isinstance(each, Group)]
        self._standing |= {group.scenario: group for group in groups}
        find = self._evidence.tried
        self._split([group for group in groups if not group.changed_nothing(find(group.scenario), self._evidence)])

    def _split(self, groups: list[Group]) -> None:
        if not groups:
            return
        members = [member for group in groups for member in group.members]
        if self._evidence.options.budget:
            self._postponed += self._likeliest_first(members)
        for group in groups:
            del self._standing[group.scenario]
            self._evidence.withdraw(group.scenario)
        if not self._evidence.options.budget:
            self.make(members)

    def _likeliest_first(self, members: list[Scenario]) -> list[Scenario]:
        """What the checks make of the groups points to a cause. With no hint, the output has simply changed."""
        families = {FAMILY_OF[fact.name] for fact in _shown_only_by_groups(judge(self._evidence, self._checks))}
        followed_up = {type(each) for run in self._evidence.wanted if run.has(Join) for each in _experiments(run)}

        def likelihood(member: Scenario) -> tuple[bool, bool]:
            planners = self._evidence.planners[member]
            return bool(planners & families) or member.has(*followed_up), "determinism" in planners

        return sorted(members, key=likelihood, reverse=True)

    def settle(self) -> list[Statement]:
        while True:
            statements = judge(self._evidence, self._checks)
            wanted = [each for each in self._evidence.wanted if each not in self._runs.unstarted]
            if suspects := self._groups_in_question(statements, wanted):
                self._split(suspects)
            elif wanted:
                self.make(wanted)
            elif self._postponed:
                # Each may settle the matter, so they go one at a time, until none can start any more.
                count = len(self._postponed) if self._runs.unstarted else 1
                step, self._postponed = self._postponed[:count], self._postponed[count:]
                self.make(step)
            else:
                return [
                    each for each in statements if not (isinstance(each, Violated) and each.runs[0].scenario.has(Join))
                ]

    def _groups_in_question(self, statements: list[Statement], wanted: list[Scenario]) -> list[Group]:
        """A group is no witness, so whatever only it shows must be shown again by one of its members."""
        news = [fact.runs[0].scenario for fact in _shown_only_by_groups(statements)]
        followed_up = {(each.ranks, each.nodes) for each in wanted if each.has(Join)}
        return [
            group
            for scenario, group in self._standing.items()
            if scenario in news or (scenario.ranks, scenario.nodes) in followed_up
        ]


def _experiments(scenario: Scenario) -> list[Perturbation]:
    return [each for each in scenario.perturbations if each.is_experiment]


def _shown_only_by_groups(statements: list[Statement]) -> list[Violated]:
    facts = [each for each in statements if isinstance(each, Violated)]
    known = {(fact.name, fact.circumstance) for fact in facts if not fact.runs[0].scenario.has(Join)}
    return [fact for fact in facts if (fact.name, fact.circumstance) not in known]
