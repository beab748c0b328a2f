"""The corners of single frameworks: pipelines that a framework rebuilds, and those that can only be loud."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from reference_frameworks import (
    BETWEEN_EPOCHS,
    MID_EPOCH,
    fit_with_lightning,
    on_ranks,
    our_warnings,
    row,
    steps_before,
    with_stateful_loader,
)
from reference_pipelines import BATCH, SIZE, Photos, Setting, augment, run_once, sized_stream
from torch.utils.data import DataLoader, get_worker_info

from repro_loader import reference as ref


def outcomes(cases, folder):
    """Return `{name: (result, warnings as one text)}` from this rank."""
    gc.freeze()
    results = {}
    for name, case in cases.items():
        (folder / name).mkdir(exist_ok=True)
        with our_warnings() as messages:
            result = case(folder / name)
        results[name] = result, " ".join(messages)
        gc.collect()
        dist.barrier()
    return results


def run(cases, ranks, folder):
    """Return `{name: (the result of each rank, the warnings of the first)}`."""
    results = on_ranks(partial(outcomes, cases, folder), ranks, folder)
    return {name: ([rank[name][0] for rank in results], results[0][name][1]) for name in cases}


def assert_three_fresh_epochs(ranks, warnings):
    steps = [step for rank in ranks for step in rank]
    assert sorted((epoch, number) for epoch, numbers, _ in steps for number in numbers) == [
        (epoch, number) for epoch in range(3) for number in range(SIZE)
    ]
    assert len({noise for _, _, noises in steps for noise in noises}) == 3 * SIZE
    assert warnings == ""


def resumes_from_a_last_step(build, folder):
    unbroken = fit_with_lightning(build, folder, save_on_last_step=True)
    return fit_with_lightning(build, folder, BETWEEN_EPOCHS) == unbroken[steps_before(BETWEEN_EPOCHS) :]


def stateful_with_a_tail():
    dataset = ref.SeededDataset(Photos(range(SIZE + 1)))
    return with_stateful_loader(Setting(1, None)).loader(dataset, sampler=ref.ElasticSampler(dataset), drop_last=True)


def stateful_stream():
    return sized_stream(with_stateful_loader(Setting(0, None)))


def run_once_in_mid_epoch(folder):
    for stop in (None, MID_EPOCH):
        fit_with_lightning(partial(run_once, Setting(0, folder)), folder, stop)


def loaded_by_the_program():
    sampler = ref.ElasticSampler(SIZE)
    sampler.load_state_dict(sampler.state_dict(consumed=SIZE - BATCH))
    assert len(sampler) == BATCH
    return DataLoader(ref.SeededDataset(Photos()), BATCH, sampler=sampler)


def shuffled_by_torch():
    return DataLoader(ref.SeededDataset(Photos()), BATCH, shuffle=True, num_workers=1)


def short_batches():
    return DataLoader(ref.SeededStream(ref.ShardedStream(range(SIZE)), augment), 3, num_workers=2)


def indices_in_a_list():
    options = {"num_workers": 1, "persistent_workers": True}
    return DataLoader(ref.SeededDataset(Photos()), BATCH, sampler=list(range(SIZE)), **options)


class InSlots(Photos):
    def __init__(self):
        super().__init__()
        self.generators = ref.SlotGenerators(4)

    def __getitem__(self, index):
        with self.generators.use(index):
            return augment(index)


def slots_without_set_epoch(folder):
    with pytest.raises(ValueError, match="has already run") as caught:
        fit_with_lightning(lambda: DataLoader(InSlots(), BATCH), folder)
    return str(caught.value)


def test_lightning_on_one_rank(tmp_path):
    pytest.importorskip("lightning")
    pytest.importorskip("torchdata.stateful_dataloader")
    cases = {
        "last step": partial(resumes_from_a_last_step, stateful_with_a_tail),
        "last step of a stream": partial(resumes_from_a_last_step, stateful_stream),
        "run once": run_once_in_mid_epoch,
        "loaded": partial(fit_with_lightning, loaded_by_the_program),
        "shuffled": partial(fit_with_lightning, shuffled_by_torch),
        "list": partial(fit_with_lightning, indices_in_a_list),
        "slots": slots_without_set_epoch,
        "short batches": partial(fit_with_lightning, short_batches),
    }
    found = run(cases, 1, tmp_path)
    assert found["last step"] == ([True], "")
    assert "first resumed epoch will be empty" in found["last step of a stream"][1]
    assert "RunOnceLoader has no state_dict" in found["run once"][1]
    assert [epoch for epoch, _, _ in found["loaded"][0][0]] == [0] + [1] * 8 + [2] * 8
    assert_three_fresh_epochs(*found["shuffled"])
    assert "Call the dataset's set_epoch" in found["list"][1]
    assert "call set_epoch before each pass" in found["slots"][0][0]
    assert "the loader's batch_size=3" in found["short batches"][1]


def for_one_replica():
    return DataLoader(Photos(), BATCH, sampler=ref.DistributedSampler(Photos(), 1, 0), num_workers=1)


def fit_on(loader, folder):
    return fit_with_lightning(lambda: loader, folder)


@pytest.mark.slow
def test_lightning_with_loaders_that_were_built_before_the_ranks_existed(tmp_path):
    pytest.importorskip("lightning")
    dataset = ref.SeededDataset(Photos())
    loaders = {
        "sampler": DataLoader(dataset, BATCH, sampler=ref.DistributedSampler(dataset)),
        "fixed": ref.FixedWorkerLoader(Photos(), BATCH, shuffle=True),
        "persistent": ref.FixedWorkerLoader(Photos(), BATCH, shuffle=True, num_workers=2, persistent_workers=True),
        "stream": DataLoader(ref.SeededStream(ref.ShardedStream(range(SIZE)), augment), BATCH),
        "prefetched": ref.Prefetcher(DataLoader(Photos(), BATCH, num_workers=1), "cpu"),
    }
    cases = {name: partial(fit_on, loader) for name, loader in loaders.items()}
    cases["resumed"] = partial(resumes_from_a_last_step, for_one_replica)
    cases["resumed, fixed"] = partial(resumes_from_a_last_step, fixed)
    found = run(cases, 2, tmp_path)
    assert "the order differs from the unbroken run's" in found["resumed"][1]
    assert found["resumed, fixed"] == ([True, True], "")
    for name in ("sampler", "fixed", "persistent"):
        assert_three_fresh_epochs(*found[name])
    assert "ShardedStream was built before the process group" in found["stream"][1]
    assert "does not shard a Prefetcher" in found["prefetched"][1]


def with_accelerate(build, folder, **configuration):
    import accelerate

    configuration = accelerate.DataLoaderConfiguration(**configuration)
    loader = accelerate.Accelerator(cpu=True, dataloader_config=configuration).prepare(build())
    return [row(epoch, batch) for epoch in range(3) for batch in loader]


def split_sampler():
    return DataLoader(Photos(), BATCH, sampler=ref.DistributedSampler(Photos()))


def split_stream():
    return DataLoader(ref.SeededStream(ref.ShardedStream(range(SIZE)), augment), BATCH, num_workers=1)


class OwnGenerator(Photos):
    def __getitem__(self, index):
        return {"id": index, "noise": get_worker_info().seed % 2**40 * SIZE + index}


def fixed(dataset_type=Photos, **options):
    return ref.FixedWorkerLoader(dataset_type(), BATCH, shuffle=True, num_workers=2, **options)


def unsplit_run_once():
    return ref.RunOnceLoader(range(SIZE), partial(map, augment), batch_size=BATCH)


@pytest.mark.slow
def test_accelerate_on_two_ranks(tmp_path):
    pytest.importorskip("accelerate")
    cases = {
        "sampler": partial(with_accelerate, split_sampler),
        "dispatched": partial(with_accelerate, split_stream),
        "not dispatched": partial(with_accelerate, split_stream, dispatch_batches=False),
        "run once": partial(with_accelerate, unsplit_run_once),
        "shuffled": partial(with_accelerate, shuffled_by_torch),
        "fixed": partial(with_accelerate, fixed),
        "split batches": partial(with_accelerate, partial(fixed, persistent_workers=True), split_batches=True),
        "worker's seed": partial(with_accelerate, partial(fixed, OwnGenerator)),
    }
    found = run(cases, 2, tmp_path)
    for name in ("sampler", "dispatched", "not dispatched"):
        assert "Pass num_replicas=1" in found[name][1]
    assert "does not shard a RunOnceLoader" in found["run once"][1]
    for name in ("shuffled", "fixed", "split batches", "worker's seed"):
        assert_three_fresh_epochs(*found[name])


def resumed_without_set_epoch(folder):
    import accelerate

    for resume in (False, True):
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
        loader = DataLoader(ref.SeededDataset(Photos()), BATCH)
        loader, model, optimizer = accelerator.prepare(loader, model, torch.optim.Adam(model.parameters()))
        if resume:
            accelerator.load_state(folder)
        for _ in loader:
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step()
        accelerator.save_state(folder)


def test_a_resume_that_accelerate_takes_for_epoch_0_is_reported(tmp_path):
    pytest.importorskip("accelerate")
    _, warnings = run({"resumed": resumed_without_set_epoch}, 1, tmp_path)["resumed"]
    assert warnings.count("call set_epoch on the prepared loader") == 1


def spawned():
    dataset = ref.SeededDataset(Photos())
    return ref.FixedWorkerLoader(
        dataset, BATCH, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
    )


def with_fabric(folder):
    import lightning

    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(shuffled_by_torch())
    return [row(epoch, batch) for epoch in range(3) for batch in loader]


@pytest.mark.slow
def test_the_epoch_reaches_spawned_workers_and_comes_from_fabric(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("lightning")
    for outcome in run({"spawn": partial(with_accelerate, spawned), "fabric": with_fabric}, 1, tmp_path).values():
        assert_three_fresh_epochs(*outcome)
