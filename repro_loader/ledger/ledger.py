"""The ledger of one stream: an account for each epoch of each run, in one kind of unit.

The reference is the smallest run. It shows what the data is, and the contract. An epoch is then held against

- that of the reference, where the reference was read to its end;
- its first pass, where the stream goes through its data again and again;
- nothing, where the reference is open or draws at random. Only the readers can then be compared.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, cached_property
from typing import cast

from repro_loader.history.events import MODEL_INPUTS, PassOf, RankDraws, Seeds
from repro_loader.history.passes import View
from repro_loader.history.trace import Trace
from repro_loader.history.values.rows import INDEX
from repro_loader.ledger.account import NONE, UNKNOWN, UNREAD, Account, Basis, Bounds, Entry
from repro_loader.ledger.contract import Contract, contract_of, owed, padding_for, with_slack
from repro_loader.ledger.diff import diff, until_repeat
from repro_loader.ledger.identity import Identity
from repro_loader.ledger.samples import Samples
from repro_loader.ledger.table import Reader
from repro_loader.ledger.tokens import Cutting, Tokens
from repro_loader.ledger.views import is_drawn_from

DRAWN = 'the data is drawn at random, so none is due; coverage="any" accepts that'

_FAIR_SHARE = 0.8  # A stream's reader with a smaller share than the others begins its second pass early.
_MOST_SLACK = 1 / 8  # of a first pass; in a short one, a tail would excuse readers that are copies
_WATCHED_STEPS = 32  # draws are recorded for at least so many
_MORE_PADDING = "the smallest scenario repeats samples, and more ranks repeat more of them, which may be padding"
_PASSES_BLUR = "the data is dealt anew for each pass, and nothing shows where a reader's first one ends"
_TOO_FEW = "the readers draw too few samples to tell whether they are copies"
_OUT_OF_STEP = "ranks draw from equally seeded generators, too far apart to compare their batches"


@dataclass(eq=False)
class Ledger:
    reference: Trace
    identity: Identity
    cutting: Cutting | None  # with one, the unit is the token
    policy: str
    reseeded: Trace | None = None  # the reference with other random numbers, which shows what is drawn

    def __post_init__(self) -> None:
        self.account, self.due, self._tokens = cache(self._account), cache(self._due), cache(Tokens.of)
        self._usual_samples = cache(Samples.of)

    def samples(self, trace: Trace, epoch: int) -> Samples:
        """Only those of the reference are kept, since those of a large run take much memory."""
        read = self._usual_samples if trace is self.reference else Samples.of
        return read(self.identity, trace, epoch, listed=True)

    def entry(self, trace: Trace, epoch: int) -> Entry | None:
        """Return None for an epoch that has no text, where tokens are the unit."""
        return self._tokens(trace, epoch, self.cutting) if self.cutting else self.samples(trace, epoch)

    @cached_property
    def epochs(self) -> list[Entry]:
        """Those of the reference. One that has run dry is a fault of its own, and the first stands in for it."""
        first, *later = (self.entry(self.reference, epoch) for epoch in range(len(self.reference.epochs)))
        assert first is not None
        return [first, *(each or first for each in later)]

    def usual(self, epoch: int) -> Entry:
        return self.epochs[min(epoch, len(self.epochs) - 1)]

    # The contract

    @cached_property
    def contract(self) -> Contract:
        contract = contract_of(self.epochs, self.policy)
        if self.policy == "auto" and self.draws_each_batch:
            return Contract.DRAWN
        if self.reseeded is None or self.policy == "any" or contract is Contract.PADDED:
            return contract
        again = [self.entry(self.reseeded, epoch) for epoch in range(len(self.reseeded.epochs))]
        pairs = [(one, other) for one, other in zip(self.epochs, again, strict=False) if other and other.closed]
        if any(other.departs_from(one) for one, other in pairs):
            return Contract.DRAWN
        # Other random numbers gave the same selection in another order, so they do not choose it.
        orders = [self.samples(trace, 0).names for trace in (self.reference, self.reseeded)]
        is_settled = len(pairs) == len(self.epochs) and diff(*orders).moved and not self.epochs[0].own_repeats
        return Contract.ONCE if is_settled else contract

    @property
    def may_depend_on_draws(self) -> bool:
        """Whether only other random numbers can show if the selection is settled."""
        if self.policy == "any" or not self.epochs[0].closed:
            return False
        if self.identity.is_exact:
            return self.contract is Contract.DRAWN and not self.epochs[0].own_repeats
        return is_drawn_from(self.reference) or self.contract is Contract.DRAWN

    @cached_property
    def draws_each_batch(self) -> bool:
        """A script with no loader has no epochs, so only its generators show that it draws."""
        has_no_loader = any(each.stream == MODEL_INPUTS for each in self.reference.of(PassOf))
        return has_no_loader and bool(_drawn_at_each_step(self.reference))

    @cached_property
    def one_pass(self) -> Entry | None:
        return self.epochs[0].one_pass()

    def _due(self, epoch: int) -> Entry | None:
        """Return None if the reference has not shown all the data."""
        if not (usual := self.usual(epoch)).closed:
            return self.one_pass
        return owed(usual, self.policy, self.contract) if isinstance(usual, Samples) else usual

    # Accounts

    def _account(self, trace: Trace, epoch: int) -> Account:
        account = self._count(trace, epoch)
        is_in_doubt = self.contract is Contract.DRAWN or not account.repeated.is_within(account.may_repeat)
        is_as_usual = account.basis is Basis.EPOCH and account.repeated.high <= account.may_repeat.high
        if account.has_overlap or is_as_usual or not is_in_doubt:
            return account
        got, usual = self.samples(trace, epoch), self.samples(self.reference, 0)
        return account.but(twins=got.twins(usual) or self._twins_behind_a_wrapper(trace, got, usual))

    def _twins_behind_a_wrapper(self, trace: Trace, got: Samples, usual: Samples) -> tuple[Reader, Reader] | None:
        """Where a wrapper regroups a stream, only the fetches show its workers. It must also hand on their repeats."""
        if got.table.stream_workers < 2 or not len(got) or 2 * until_repeat(got.shares[0]) >= until_repeat(usual.names):
            return None
        fetched, first_rank = Identity(View.FETCHED), got.table.passes[:1]
        return Samples.of(fetched, trace, 0, first_rank).twins(Samples.of(fetched, self.reference, 0))

    def _count(self, trace: Trace, epoch: int) -> Account:
        got, usual, due = self.entry(trace, epoch), self.usual(epoch), self.due(epoch)
        if got is None:
            return Account(len(usual)).left_open("some run has no field of tokens")
        if self.contract is Contract.DRAWN:
            return self._of_draws(trace, epoch, got)
        if due is None:  # An endless stream is judged on what was read. A long one could still go wrong in the rest.
            account = got.beside(usual)
            is_final = trace.is_endless or account.repeated.doubt
            return account if is_final else account.but(repeated=account.repeated.left_open(UNREAD))
        if not usual.closed or self._counts_its_steps(trace, got):
            account = self._of_first_pass(got, self.one_pass or due)
        elif got.closed:
            return self._of_epoch(got, due)
        else:
            account = self._of_epoch(got, due)
            account = account.but(lost=UNKNOWN, repeated=account.repeated.left_open(UNREAD))
            account = with_slack(account, got, self.policy, self._padding(got))
        is_undecided = not account.has_overlap and not account.repeated.is_within(account.may_repeat)
        if is_undecided and self.contract is Contract.ONCE and (readers := got.beside(due)).repeated.low > got.tail:
            return readers
        return account

    def _padding(self, got: Entry) -> Bounds:
        if self.contract is not Contract.PADDED:
            return NONE
        return padding_for(cast(Samples, got), cast("list[Samples]", self.epochs))

    def _of_epoch(self, got: Entry, due: Entry) -> Account:
        account = with_slack(got.against(due), got, self.policy, self._padding(got))
        if self.contract is Contract.PADDED:
            account = account.but(repeated=account.repeated._replace(doubt=_MORE_PADDING))
        has_no_size = not (isinstance(due, Samples) and due.size)
        if self.policy in ("exact", "padded") and due.table.drop_last and has_no_size:
            doubt = "what drop_last takes from the smallest scenario too cannot be seen"
            account = account.but(lost=account.lost.left_open(doubt))
        return account

    def _counts_its_steps(self, trace: Trace, got: Entry) -> bool:
        """Tell whether a loop takes as many steps on each of several ranks, which go through their shares again."""
        usual = self.epochs[0]
        if self.policy != "auto" or trace.built.kind not in ("loop", "iterable", "script"):
            return False
        steps = {each.steps for each in (*usual.table.passes, *got.table.passes)}
        has_more_ranks = len(got.table.passes) > len(usual.table.passes)
        return has_more_ranks and len(steps) == 1 and got.own_repeats > usual.own_repeats + got.noise

    def _of_first_pass(self, got: Entry, due: Entry) -> Account:
        if lengths := got.own_passes():  # Each reader keeps to its share, so their first passes make an epoch.
            passes = got.first(lengths, closed=True)
            return with_slack(passes.against(due), passes, self.policy).but(basis=Basis.FIRST_PASS)
        # The data is dealt anew for each pass, so only a fair part of each reader's samples is surely of the first.
        fair, table = len(due) // max(1, len(got.sizes)), got.table
        is_dealt_evenly = not self.cutting and self.identity.fields == (INDEX,)
        length = fair // table.batch * table.batch if is_dealt_evenly else int(_FAIR_SHARE * fair)
        window = got.first([length] * len(got.sizes))
        surely, whole = window.against(due), with_slack(got.against(due), got, self.policy)
        wider = window if is_dealt_evenly else got.first([fair] * len(got.sizes))
        at_most = surely if wider is window else wider.against(due)
        # A reader with a small share may have begun again even so.
        early = min(window.own_repeats, surely.repeated.low)
        repeated = Bounds(surely.repeated.low - early, at_most.repeated.high, at_most.repeated.doubt or _PASSES_BLUR)
        # Units of a second pass would hide a loss. Like the data's own copies, one in so many stays with its reader.
        hidden = max(0, wider.own_repeats * len(got.sizes) - due.own_repeats)
        lost = Bounds(
            whole.lost.low, max(whole.lost.high, at_most.lost.high + hidden), at_most.lost.doubt or _PASSES_BLUR
        )
        if not (length and min(got.sizes, default=0) >= 2 * fair and got.has_every_reader_begun_again()):
            repeated, lost = repeated.left_open(UNREAD), Bounds(0, lost.high, UNREAD)
        allowed = 0 if is_dealt_evenly else min(got.tail - 1, int(_MOST_SLACK * len(window))) + got.noise
        # Shares of a stream may be so unequal that one reader is well into its second pass.
        may_repeat = Bounds(allowed, allowed if is_dealt_evenly else max(allowed, _MOST_SLACK * len(window)))
        # The pass's end is only estimated, so a loss that is a large part of it is not known to be a tail.
        is_short = not is_dealt_evenly and whole.may_lose.low > _MOST_SLACK * len(due) + got.noise
        may_lose = whole.may_lose._replace(low=allowed) if is_short else whole.may_lose
        account = whole.but(lost=lost, repeated=repeated, repeats=surely.repeats, basis=Basis.FIRST_PASS)
        return account.but(may_lose=may_lose, may_repeat=may_repeat)

    def _of_draws(self, trace: Trace, epoch: int, got: Entry) -> Account:
        usual = self.usual(epoch)
        # Readers may agree, if that is what it takes to give what a single reader gives.
        is_compared = got.closed and usual.closed and (trace is not self.reference or len(got.sizes) == 1)
        has_names = bool(self.cutting) or not self.identity.doubt
        if is_compared and has_names and with_slack(got.against(usual), got, "auto").has_held:
            return Account(len(usual))
        lost = NONE if self.policy == "any" else NONE.left_open(DRAWN)
        rows, usual_rows = self.samples(trace, epoch), self.samples(self.reference, 0)
        with_replacement = self.draws_each_batch or usual.own_repeats > usual.noise
        for one, other in ((rows, usual_rows), (got, usual)) if with_replacement and self.policy != "any" else ():
            if (shared := one.beside(other)).has_overlap and (one is got or self.draws_each_batch):
                return shared.but(lost=lost)
        repeated = NONE
        if len(got.sizes) > 1 and (rows.with_equal_starts or not (has_names or self.draws_each_batch)):
            repeated = NONE.left_open(self.identity.doubt or _TOO_FEW)
        elif self.draws_each_batch and _are_out_of_step_in_one_stream(trace):
            repeated = NONE.left_open(_OUT_OF_STEP)
        elif self.policy != "any" and not with_replacement and (self.cutting or rows.repeats > rows.own_repeats):
            repeated = NONE.left_open(DRAWN) if len(got.sizes) > 1 else NONE
        return Account(len(got), lost, repeated, basis=Basis.READERS)


def _drawn_at_each_step(trace: Trace) -> list[str]:
    steps = min(trace.epochs[0][0].read, _WATCHED_STEPS)
    counts = Counter(draw.generator for each in trace.of(RankDraws) if each.rank == 0 for draw in each.draws)
    return [generator for generator, count in counts.items() if count >= max(1, steps - 1)]


def _are_out_of_step_in_one_stream(trace: Trace) -> bool:
    """The first rank often evaluates too, which moves it ahead. Ranks that stay in step each keep their own part."""
    generators, starts = _drawn_at_each_step(trace), defaultdict(set)
    for seeds in trace.of(Seeds):
        drawn = [draw.start for each in trace.of(RankDraws) if each.rank == seeds.rank for draw in each.draws]
        starts[repr([seeds.seeds.get(name) for name in generators])].add(tuple(drawn[:_WATCHED_STEPS]))
    return any(len(each) > 1 for each in starts.values())
