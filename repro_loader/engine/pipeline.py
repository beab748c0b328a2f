"""Turn whatever the user handed over into something that yields batches."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler, default_collate

from repro_loader.engine.job import is_indexed
from repro_loader.errors import UsageError
from repro_loader.probes import torch_private
from repro_loader.probes.callsite import origin_of
from repro_loader.scenario.env import Env
from repro_loader.trace.fields import attributes, is_array

_BATCH_SIZE = 4


@dataclass
class Pipeline:
    batches: Any
    kind: str  # loader, dataset, sampler, iterable or loop
    adapted: bool = False

    def parts(self) -> list[Any]:
        """Return the objects that may have `set_epoch` or `state_dict`, the outermost first."""
        batch_sampler = getattr(self.batches, "batch_sampler", None)
        found = [self.batches, batch_sampler, getattr(batch_sampler, "sampler", None)]
        found += [getattr(self.batches, name, None) for name in ("sampler", "dataset")]
        return list({id(part): part for part in found if part is not None}.values())

    def with_set_epoch(self) -> list[Any]:
        return [part for part in self.parts() if callable(getattr(part, "set_epoch", None))]

    def stateful(self) -> list[Any]:
        found = [part for part in self.parts() if hasattr(part, "state_dict") and hasattr(part, "load_state_dict")]
        # A loader that has a state answers for its parts.
        return found[:1] if found and found[0] is self.batches else found

    def state_author(self) -> str:
        """Return "library" where only an inner part has a state, which its user may never have meant to save."""
        parts = self.stateful()
        incidental = all(part is not self.batches and origin_of(part.state_dict) == "library" for part in parts)
        return "" if not parts else "library" if incidental else "own"

    @property
    def is_plain_loader(self) -> bool:
        return getattr(type(self.batches), "__iter__", None) is DataLoader.__iter__

    @property
    def single_use(self) -> bool:
        kind = type(self.batches)
        builtin = kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")
        return builtin or torch_private.is_loader_iterator(self.batches)


def is_factory(target: Any) -> bool:
    return isinstance(target, type) or (
        callable(target) and not hasattr(target, "__iter__") and not _is_dataset(target)
    )


def is_loop(target: Any) -> bool:
    return inspect.isgeneratorfunction(target)


def takes_env(factory: Any, params: Mapping[str, Any]) -> bool:
    signature = inspect.signature(factory)
    first = next(iter(signature.parameters.values()), None)
    # A first parameter with a default, as in `make_loader(batch_size=8)`, is not asking for `env`.
    wanted = first is not None and first.kind != first.VAR_KEYWORD and first.name not in params
    wanted = wanted and first is not None and (first.default is first.empty or first.name == "env")
    try:
        signature.bind(*[None] * wanted, **params)
    except TypeError as error:
        raise UsageError(
            f"the target must take `env` or no argument, but its signature is {signature}: {error}"
        ) from None
    return wanted


def accepts(factory: Any, params: Mapping[str, Any]) -> bool:
    try:
        takes_env(factory, params)
    except UsageError:
        return False
    return True


def build(target: Any, env: Env, params: Mapping[str, Any]) -> Pipeline:
    given_env = is_factory(target) and takes_env(target, params)
    made = target(*[env] * given_env, **params) if is_factory(target) else target
    if inspect.isgenerator(made):
        return Pipeline(made, "loop")
    if not given_env:
        _adapt(made, env)
    built = Pipeline(*_classify(made, env), adapted=not given_env)
    if env.prefetch_factor and built.is_plain_loader and built.batches.num_workers:
        built.batches.prefetch_factor = env.prefetch_factor
    return built


def _is_dataset(value: Any) -> bool:
    return isinstance(value, Dataset) or (
        is_indexed(value) and (hasattr(value, "__getitems__") or not hasattr(value, "__iter__"))
    )


def _classify(made: Any, env: Env) -> tuple[Any, str]:
    if isinstance(made, DataLoader):
        return made, "loader"
    if isinstance(made, Sampler):
        return made, "sampler"
    if _is_dataset(made) and not (hasattr(made, "__iter__") and _loaders_in(made)):
        return _plain_loader(made, env), "dataset"
    several = isinstance(made, (tuple, list)) and any(isinstance(item, (DataLoader, Dataset)) for item in made)
    if several or isinstance(made, (str, bytes, Mapping)) or is_array(made) or not hasattr(made, "__iter__"):
        got = "None" if made is None else f"a value of type {type(made).__name__}"
        raise UsageError(f"the target gave {got}; expected one loader, dataset, sampler or iterable of batches")
    return made, "iterable"


def _loaders_in(holder: Any) -> list[DataLoader[Any]]:
    values = list(attributes(holder).values())
    values += itertools.chain.from_iterable(value[:100] for value in values[:] if isinstance(value, (list, tuple)))
    return [value for value in values if isinstance(value, DataLoader)]


def _collate_any(samples: list[Any]) -> Any:
    """A dataset alone promises nothing about collation, so samples that cannot be stacked stay a list."""
    try:
        return default_collate(samples)
    except (TypeError, RuntimeError, KeyError, ValueError, OverflowError, IndexError, AttributeError):
        return samples


def _plain_loader(dataset: Any, env: Env) -> DataLoader[Any]:
    if isinstance(dataset, IterableDataset):
        # With one sample a batch, our choice of a batch size cannot make the length wrong or the ranks uneven.
        return DataLoader(dataset, 1, num_workers=env.num_workers, collate_fn=_collate_any)
    if not hasattr(dataset, "__len__"):
        raise UsageError(f"{type(dataset).__name__} has no __len__, so hand it over in a loader with a sampler")
    sampler: Sampler[int] = DistributedSampler(dataset, env.data_world_size, env.data_rank, shuffle=False)
    return DataLoader(dataset, _BATCH_SIZE, sampler=sampler, num_workers=env.num_workers, collate_fn=_collate_any)


def _adapt(made: Any, env: Env) -> None:
    """Fit something that never saw `env` to the scenario."""
    for loader in [made] if isinstance(made, DataLoader) else _loaders_in(made):
        torch_private.override_workers(loader, env.num_workers)
        for part in Pipeline(loader, "loader").parts():
            _rebuild_sampler(part, env)
    _rebuild_sampler(made, env)


def _rebuild_sampler(part: Any, env: Env) -> None:
    # A subclass with a constructor of its own may have derived more from the rank than we can know.
    if isinstance(part, DistributedSampler) and type(part).__init__ is DistributedSampler.__init__:
        place = (env.data_world_size, env.data_rank)
        DistributedSampler.__init__(part, part.dataset, *place, part.shuffle, part.seed, part.drop_last)
