"""How a piece learns its rank, whoever started it."""

import multiprocessing.forkserver
import operator
from functools import partial

import pytest
import torch.distributed as dist
from reference_helpers import Noisy, in_process_group, samples
from torch.utils.data import DataLoader

from repro_loader import reference as ref


def taking_turns(rank):
    """The first rank builds and reads before the second goes on, as under `main_process_first()`."""
    if rank:
        dist.barrier()
    share = list(ref.DistributedSampler(range(8), seed=5 + rank))
    if not rank:
        dist.barrier()
    return share


def test_ranks_that_take_turns_agree_on_a_seed(tmp_path):
    expected = [list(ref.DistributedSampler(range(8), 2, rank, seed=5)) for rank in range(2)]
    assert in_process_group(taking_turns, 2, tmp_path) == expected


def read_all(pieces, rank):
    return [list(piece) for piece in pieces]


def test_a_piece_that_was_built_before_the_group_takes_its_ranks_share(tmp_path):
    pieces = ref.ElasticSampler(4, shuffle=False), ref.ShardedStream(range(4))
    assert in_process_group(partial(read_all, pieces), 2, tmp_path) == [[[0, 2]] * 2, [[1, 3]] * 2]


@pytest.mark.parametrize(
    "variables",
    [{"WORLD_SIZE": "2", "LOCAL_RANK": "1"}, {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}],
    ids=["Lightning's launcher", "srun"],
)
def test_a_launcher_that_names_no_rank_needs_the_group_or_the_arguments(variables, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for piece in (ref.DistributedSampler(range(4)), ref.ShardedStream(range(4)), ref.FixedWorkerLoader(range(4))):
        with pytest.raises(ValueError, match=r"the rank is not known.*train_dataloader"):
            list(piece)
    assert list(ref.ShardedStream(range(4), 2, 1)) == [1, 3]


def draws_of_a_worker(rank):
    def draws(method, **given):
        options = {"worker_init_fn": partial(ref.seed_worker, seed=0, **given), "multiprocessing_context": method}
        return samples(DataLoader(Noisy(2), num_workers=1, collate_fn=list, **options))

    # The server of an earlier test belongs to the process that this one was forked from.
    multiprocessing.forkserver._forkserver.__init__()
    return not rank or draws("forkserver") == draws("fork", rank=rank)


@pytest.mark.slow
def test_a_forkserver_worker_knows_its_rank_without_any_variable(tmp_path):
    assert in_process_group(draws_of_a_worker, 2, tmp_path) == [True, True]


def rank_in_a_pool(rank):
    if not rank:
        return 0
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(operator.attrgetter("rank"), [ref.SeededStream(range(4))])


@pytest.mark.slow
def test_a_pool_of_the_programs_own_knows_its_rank_too(tmp_path):
    assert in_process_group(rank_in_a_pool, 2, tmp_path) == [0, 1]
