"""What only a later event shows to be wrong: a resume, a piece that is built anew, a length that was kept."""

import itertools
from functools import partial

import pytest
import torch
from reference_helpers import Noisy, add_noise, refused, samples
from torch.utils.data import DataLoader

from repro_loader import reference as ref

SIZE = 4
LOADERS = {
    "dataset": lambda seed: DataLoader(ref.SeededDataset(Noisy(SIZE), seed=seed), collate_fn=list),
    "dataset, worker": lambda seed: DataLoader(
        ref.SeededDataset(Noisy(SIZE), seed=seed), collate_fn=list, num_workers=1, persistent_workers=True
    ),
    "sampler": lambda seed: DataLoader(range(SIZE), sampler=ref.ElasticSampler(SIZE, seed=seed), collate_fn=list),
    "stream": lambda seed: DataLoader(ref.SeededStream(range(SIZE), add_noise, seed=seed), collate_fn=list),
    "fixed": lambda seed: ref.FixedWorkerLoader(Noisy(SIZE), seed=seed, collate_fn=list),
    "fixed, worker": lambda seed: ref.FixedWorkerLoader(Noisy(SIZE), seed=seed, collate_fn=list, num_workers=1),
    "run once": lambda seed: ref.RunOnceLoader(range(SIZE), partial(map, add_noise), seed=seed, collate_fn=list),
}
MOMENTUM = partial(torch.optim.SGD, momentum=0.9)


def new_optimizer(kind=torch.optim.SGD):
    weight = torch.nn.Parameter(torch.zeros(()))
    weight.grad = torch.ones(())
    return kind([weight], lr=0.1)


def resumed_optimizer(kind, steps):
    saved, resumed = new_optimizer(kind), new_optimizer(kind)
    for _ in range(steps):
        saved.step()
    resumed.load_state_dict(saved.state_dict())
    return resumed


def train(loader, optimizer):
    """Return the samples that have been stepped on."""
    seen = []
    for batch in loader:
        optimizer.step()
        seen += batch
    return seen


def set_epoch(loader, epoch):
    next(part for part in (loader, *vars(loader).values()) if hasattr(part, "set_epoch")).set_epoch(epoch)


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, MOMENTUM) for name in LOADERS), ("dataset", torch.optim.Adam), ("sampler", torch.optim.Adam)],
)
def test_a_resume_that_names_no_epoch_is_refused_before_its_first_step(name, kind):
    optimizer = resumed_optimizer(kind, SIZE)
    with refused(RuntimeError, "the optimizer was resumed.*Call its set_epoch"):
        train(LOADERS[name](0), optimizer)
    assert optimizer.param_groups[0]["params"][0] == 0
    loader = LOADERS[name](0)
    set_epoch(loader, 0)
    assert len(train(loader, optimizer)) == SIZE


@pytest.mark.parametrize(("kind", "steps"), [(torch.optim.Adam, SIZE - 1), (torch.optim.Adagrad, 0), (MOMENTUM, 0)])
def test_an_optimizer_that_has_not_had_an_epoch_may_train_on_the_first(kind, steps):
    assert len(train(LOADERS["dataset"](0), resumed_optimizer(kind, steps))) == SIZE


@pytest.mark.parametrize("name", LOADERS)
def test_a_piece_that_is_built_anew_in_each_epoch_needs_an_epoch_or_another_seed(name):
    optimizer = new_optimizer()
    assert train(LOADERS[name](0), optimizer) != train(LOADERS[name](1), optimizer)
    with refused(RuntimeError, "built anew with the same seed.*Call its set_epoch"):
        train(LOADERS[name](0), optimizer)


@pytest.mark.parametrize("name", LOADERS)
def test_a_validation_that_names_no_epoch_is_not_taken_for_training(name):
    optimizer, validations = resumed_optimizer(MOMENTUM, SIZE), [LOADERS[name](0) for _ in range(3)]
    for validation in validations:
        assert len(samples(validation)) == SIZE
        optimizer.step()


def test_a_validation_that_stays_open_is_not_taken_for_a_piece_that_was_built_anew():
    optimizer, training, validation = new_optimizer(), iter(LOADERS["stream"](0)), iter(LOADERS["stream"](0))
    first = next(training)
    optimizer.step()
    assert next(validation) == first
    assert len(train(training, optimizer)) == SIZE - 1


def test_an_epoch_0_that_was_set_once_may_stay_for_validation_but_not_for_training():
    dataset = ref.SeededDataset(Noisy(SIZE))
    dataset.set_epoch(0)
    loader, optimizer = DataLoader(dataset, sampler=ref.ElasticSampler(dataset), collate_fn=list), new_optimizer()
    loader.sampler.set_epoch(0)
    first = train(loader, optimizer)
    loader.sampler.set_epoch(1)
    assert sorted(samples(loader)) == sorted(first)
    with refused(RuntimeError, "told epoch 0 once, and the loop has moved on"):
        train(loader, optimizer)


def epochs_after_a_resume(steps_of):
    loader = DataLoader(range(12), 2, sampler=ref.ElasticSampler(12), collate_fn=list)
    loader.sampler.load_state_dict(loader.sampler.state_dict(consumed=8))
    kept, lengths = len(loader), []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        lengths.append(len(list(itertools.islice(loader, steps_of(loader, kept)))))
    return lengths


def test_a_loop_that_keeps_a_shortened_length_is_refused():
    assert epochs_after_a_resume(lambda loader, kept: len(loader)) == [2, 6, 6]
    assert epochs_after_a_resume(lambda loader, kept: None) == [2, 6, 6]
    assert epochs_after_a_resume(lambda loader, kept: 1) == [1, 1, 1]
    with pytest.raises(RuntimeError, match=r"Ask len\(loader\) in every epoch"):
        epochs_after_a_resume(lambda loader, kept: kept)
