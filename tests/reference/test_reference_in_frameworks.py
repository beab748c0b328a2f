"""The corners of single frameworks that the grid does not reach."""

import importlib
import itertools
import logging
import os
import tempfile
from functools import partial

import pytest
import torch
import torch.distributed as dist
from reference_helpers import PATIENCE, in_process_group
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.grid.cells import BATCH, SIZE, Photos, augment
from repro_loader import reference as ref

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def frameworks():
    for module in ("lightning", "accelerate", "torchdata.stateful_dataloader", "torch._dynamo", "datasets"):
        pytest.importorskip(module)


def as_under_torchrun(function, rank):
    ranks = dist.get_world_size()
    os.environ.update(ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1")
    if ranks > 1:
        # The group exists already, so nothing listens on this port.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    logging.disable(logging.WARNING)
    # Equally seeded ranks are the hard case for augmentation.
    torch.manual_seed(0)
    return function()


@pytest.fixture
def on_ranks(tmp_path):
    def run(ranks, function, *arguments, **options):
        folder = type(tmp_path)(tempfile.mkdtemp(dir=tmp_path))
        task = partial(as_under_torchrun, partial(function, *arguments, **options))
        return in_process_group(task, ranks, folder, patience=2 * PATIENCE)

    return run


def pairs(batch):
    return list(zip(batch["id"].tolist(), batch["noise"].tolist(), strict=True))


def assert_three_fresh_epochs(ranks):
    seen = [pair for rank in ranks for pair in rank]
    assert sorted(number for number, _ in seen) == sorted([*range(SIZE)] * 3)
    assert len({noise for _, noise in seen}) == 3 * SIZE


def stateful(*arguments, **options):
    return importlib.import_module("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **options)


def fit(build, checkpoint=None, save_at=None, on_epoch=None, estimates=False, **options):
    """Train for three epochs, from `checkpoint` unless that is to be written at step `save_at`."""
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    seen, loader = [], build() if callable(build) else build

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def on_train_epoch_start(self):
            if on_epoch:
                on_epoch(loader, self.current_epoch)

        def training_step(self, batch):
            seen.extend(pairs(batch.get("short", batch)))
            return self.weight * 0

        def on_train_batch_end(self, *arguments):
            if self.global_step == save_at:
                self.trainer.save_checkpoint(checkpoint)

        def configure_optimizers(self):
            if estimates:
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    if dist.get_world_size() > 1:
        options |= {"strategy": "ddp", "devices": dist.get_world_size(), "plugins": [TorchElasticEnvironment()]}
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet, **options)
    try:
        trainer.fit(Model(), loader, ckpt_path=None if save_at else checkpoint)
    except RuntimeError as error:
        # After an error in its first iter(loader), Lightning raises another one as it tears down.
        raise error.__context__ if "iter(combined_loader)" in str(error) else error from None
    return seen


def resumes(build, step, folder, **options):
    unbroken = fit(build, folder / "checkpoint", step, **options)
    return fit(build, folder / "checkpoint", **options) == unbroken[step * BATCH :]


def sampled(loader_type=DataLoader, size=SIZE, num_replicas=None, **options):
    dataset = ref.SeededDataset(Photos(range(size)))
    return loader_type(dataset, BATCH, sampler=ref.ElasticSampler(dataset, num_replicas), **options)


def fixed(dataset_type=Photos, **options):
    return ref.FixedWorkerLoader(dataset_type(), BATCH, shuffle=True, **{"num_workers": 1, **options})


def streamed(loader_type=DataLoader, source=range(SIZE), batch_size=BATCH, **options):
    return loader_type(ref.SeededStream(ref.ShardedStream(source), augment), batch_size, **options)


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(range(SIZE))


def beside_a_longer_loader():
    return {"short": sampled(stateful, SIZE // 2), "long": stateful(range(SIZE), BATCH)}


@pytest.mark.parametrize(
    ("ranks", "build", "step"),
    [
        (1, partial(sampled, stateful, SIZE + 1, drop_last=True, num_workers=1), 16),
        (1, beside_a_longer_loader, 14),
        (2, fixed, 8),
    ],
    ids=["after a last step", "in a second round", "with Lightning's sampler"],
)
def test_lightning_resumes(ranks, build, step, on_ranks, tmp_path):
    assert all(on_ranks(ranks, resumes, build, step, tmp_path))


@pytest.mark.parametrize(
    ("build", "step", "words"),
    [
        (sampled, 11, "Use a StatefulDataLoader"),
        (partial(streamed, stateful, Unsized()), 11, "with a __len__"),
        (partial(streamed, stateful), 16, "resumed epoch would be empty"),
    ],
)
def test_lightning_is_refused_a_resume_that_would_lose_batches(build, step, words, on_ranks, tmp_path):
    with pytest.raises(RuntimeError, match=words):
        on_ranks(1, resumes, build, step, tmp_path)


def test_a_loader_that_lightning_starts_before_it_resumes_is_right_or_refused(on_ranks, tmp_path):
    assert on_ranks(1, resumes, sampled, 8, tmp_path, estimates=True) == [True]
    with pytest.raises(RuntimeError, match="estimated_stepping_batches has started the loader"):
        on_ranks(1, resumes, partial(sampled, num_workers=1), 8, tmp_path, estimates=True)


def loaded_by_the_program():
    loader = sampled()
    loader.sampler.load_state_dict(loader.sampler.state_dict(consumed=SIZE - BATCH))
    return loader


def unsplit_prefetcher():
    return ref.Prefetcher(DataLoader(Photos(), BATCH), "cpu")


@pytest.mark.parametrize(
    ("ranks", "build", "words"),
    [
        (1, loaded_by_the_program, "after load_state_dict"),
        (1, partial(streamed, batch_size=3, num_workers=2, source=range(14)), "the loader's batch_size=3"),
        (2, partial(sampled, num_replicas=1), "Leave num_replicas out"),
        (2, unsplit_prefetcher, "does not shard a Prefetcher"),
    ],
)
def test_lightning_is_refused_a_loader_that_it_would_cut_or_not_split(ranks, build, words, on_ranks):
    with pytest.raises((RuntimeError, ValueError), match=words):
        on_ranks(ranks, fit, build)


class Buckets:
    """A batch sampler whose sampler no framework can see."""

    def __init__(self, order):
        self.order = order

    def __len__(self):
        return len(self.order) // BATCH

    def __iter__(self):
        return iter(torch.tensor(list(self.order)).view(-1, BATCH).tolist())


def bucketed():
    dataset = ref.SeededDataset(Photos())
    options = {"num_workers": 1, "persistent_workers": True}
    return DataLoader(dataset, batch_sampler=Buckets(ref.ElasticSampler(dataset)), **options)


def told(loader, epochs):
    seen = []
    for epoch in epochs:
        loader.sampler.set_epoch(epoch)
        seen += [pair for batch in loader for pair in pairs(batch)]
    return seen


def test_lightnings_epoch_reaches_a_hidden_sampler(on_ranks):
    assert on_ranks(1, fit, bucketed) == [told(sampled(), range(3))]


def from_epoch_100(loader, epoch):
    loader.sampler.set_epoch(100 + epoch)


def test_the_programs_epoch_wins_over_lightnings(on_ranks):
    assert on_ranks(1, fit, sampled, on_epoch=from_epoch_100) == [told(sampled(), range(100, 103))]


@pytest.mark.parametrize("build", [sampled, streamed, partial(fixed, persistent_workers=True)])
def test_a_loader_may_be_built_before_lightnings_ranks_exist(build, on_ranks):
    assert_three_fresh_epochs(on_ranks(2, fit, build()))


def prepared(build, **configuration):
    import accelerate

    configuration = accelerate.DataLoaderConfiguration(**configuration)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    return accelerator, accelerator.prepare(build())


def with_accelerate(build, **configuration):
    _, loader = prepared(build, **configuration)
    return [pair for _ in range(3) for batch in loader for pair in pairs(batch)]


class OwnGenerator(Photos):
    def __getitem__(self, index):
        return {"id": index, "noise": get_worker_info().seed % 2**40 * SIZE + index}


@pytest.mark.parametrize(
    ("build", "configuration"),
    [
        (partial(fixed, persistent_workers=True), {"split_batches": True}),
        (partial(fixed, OwnGenerator), {}),
        (partial(sampled, num_replicas=1, num_workers=1, persistent_workers=True), {"use_stateful_dataloader": True}),
    ],
)
def test_accelerate_rebuilds_a_loader(build, configuration, on_ranks):
    assert_three_fresh_epochs(on_ranks(2, with_accelerate, build, **configuration))


def test_accelerates_epoch_reaches_spawned_workers(on_ranks):
    build = partial(sampled, num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    assert on_ranks(1, with_accelerate, build) == [told(sampled(), range(3))]


@pytest.mark.parametrize(("build", "configuration"), [(sampled, {}), (streamed, {"dispatch_batches": False})])
def test_accelerate_is_refused_what_has_been_split_already(build, configuration, on_ranks):
    with pytest.raises(RuntimeError, match="Pass num_replicas=1"):
        on_ranks(2, with_accelerate, build, **configuration)


def gathered():
    accelerator, loader = prepared(partial(DataLoader, range(26), 4))
    return sorted(int(n) for batch in ref.Prefetcher(loader, "cpu") for n in accelerator.gather_for_metrics(batch))


def test_a_prefetcher_leaves_accelerates_metrics_whole(on_ranks):
    assert on_ranks(2, gathered) == [list(range(26))] * 2


def from_epoch_2(part):
    _, loader = prepared(sampled)
    (loader.dataset if part == "dataset" else loader.batch_sampler.sampler).set_epoch(2)
    return sorted(pair for batch in loader for pair in pairs(batch))


@pytest.mark.parametrize("part", ["dataset", "sampler"])
def test_the_programs_epoch_wins_over_accelerates_count(part, on_ranks):
    assert on_ranks(1, from_epoch_2, part) == [sorted(told(sampled(), [2]))]


def alone(**options):
    return DataLoader(ref.SeededDataset(Photos()), BATCH, **options)


def told_alone(epochs, batches=None):
    loader, seen = alone(), []
    for epoch in epochs:
        loader.dataset.set_epoch(epoch)
        seen.append([pair for batch in itertools.islice(loader, batches) for pair in pairs(batch)])
    return seen


def prepared_epochs(options, calls, batches):
    """Make one pass for each of `calls`, after telling the prepared loader or the dataset that number, if any."""
    _, loader = prepared(partial(alone, **options))
    seen = []
    for part, epoch in calls:
        if part is not None:
            (loader if part == "loader" else loader.dataset).set_epoch(epoch)
        seen.append([pair for batch in itertools.islice(loader, batches) for pair in pairs(batch)])
    return seen


NO_CALL = None, None


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["0", "persistent"])
@pytest.mark.parametrize(
    ("calls", "batches", "epochs"),
    [
        ([("dataset", 0), NO_CALL, NO_CALL], None, [0, 0, 0]),
        ([("loader", 3), NO_CALL, NO_CALL], None, [3, 4, 5]),
        ([("loader", 0), ("loader", 1), ("loader", 2)], 2, [0, 1, 2]),
        ([NO_CALL, ("loader", 0), ("dataset", 7)], 2, [0, 0, 7]),
    ],
    ids=["validation", "count set once", "left early", "after a look"],
)
def test_the_programs_calls_are_told_from_accelerates(options, calls, batches, epochs, on_ranks):
    assert on_ranks(1, prepared_epochs, options, calls, batches) == [told_alone(epochs, batches)]


def after_skipping(build):
    accelerator, loader = prepared(build)
    seen = []
    for epoch in (1, 2, 3):
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, 2) if epoch == 1 else loader
        seen.append(sorted(pair for batch in batches for pair in pairs(batch)))
    return seen[1:]


@pytest.mark.parametrize("build", [sampled, alone, partial(sampled, num_workers=1, persistent_workers=True)])
def test_the_epochs_after_skipped_batches_are_their_own(build, on_ranks):
    assert on_ranks(1, after_skipping, build) == [told_alone([2, 3])]


def with_a_trainers_callback(folder):
    import transformers

    dataset, seen, epochs = ref.SeededDataset(Photos()), [], itertools.count(100)

    class Model(torch.nn.Linear):
        def forward(self, id, noise):
            seen.extend(pairs({"id": id, "noise": noise}))
            return {"loss": self.weight.sum() * 0}

    class SetsEpoch(transformers.TrainerCallback):
        def on_epoch_begin(self, *arguments, **others):
            dataset.set_epoch(next(epochs))

    options = {"num_train_epochs": 3, "use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), **options)
    transformers.Trainer(Model(1, 1), arguments, train_dataset=dataset, callbacks=[SetsEpoch()]).train()
    return [sorted(seen[first : first + SIZE]) for first in range(0, len(seen), SIZE)]


def test_the_programs_epoch_wins_over_the_trainers(on_ranks, tmp_path):
    pytest.importorskip("transformers.trainer")
    assert on_ranks(1, with_a_trainers_callback, tmp_path) == [told_alone(range(100, 103))]


def resumed_under_fabric():
    import lightning

    fabric, model = lightning.Fabric(accelerator="cpu"), torch.nn.Linear(1, 1)
    model(torch.ones(1)).sum().backward()
    saved, optimizer = (torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for _ in range(2))
    saved.step()
    optimizer.load_state_dict(saved.state_dict())
    optimizer = fabric.setup(model, optimizer)[1]
    for _ in fabric.setup_dataloaders(sampled()):
        optimizer.step()


def test_a_resume_that_fabric_takes_for_epoch_0_is_refused(on_ranks):
    with pytest.raises(RuntimeError, match="the optimizer was resumed"):
        on_ranks(1, resumed_under_fabric)


def resumed_by_accelerate(folder, *, sets_epoch, stop, **configuration):
    runs = []
    for resume in (False, True):
        accelerator, loader = prepared(sampled, **configuration)
        model = torch.nn.Linear(1, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        if resume:
            accelerator.load_state(folder)
        runs.append([])
        for epoch in range(resume * stop // 8, 3):
            if resume and sets_epoch:
                loader.set_epoch(epoch)
            for batch in loader:
                accelerator.backward(model(torch.ones(1)).sum())
                optimizer.step()
                runs[-1].append(pairs(batch))
                if len(runs[0]) == stop and not resume:
                    accelerator.save_state(folder)
    return runs[1] == runs[0][stop:]


@pytest.mark.parametrize(("stop", "is_stateful"), [(8, False), (11, True), (16, True)])
def test_a_resume_that_accelerate_takes_for_epoch_0_is_refused(stop, is_stateful, on_ranks, tmp_path):
    resume = partial(on_ranks, 1, resumed_by_accelerate, tmp_path, stop=stop, use_stateful_dataloader=is_stateful)
    assert resume(sets_epoch=True) == [True]
    with pytest.raises(RuntimeError, match="the optimizer was resumed"):
        resume(sets_epoch=False)
