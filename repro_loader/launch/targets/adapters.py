"""Turn whatever the user handed over into a pipeline. Each kind of target has an adapter."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from repro_loader.errors import UsageError
from repro_loader.history.values.fields import attributes, is_array
from repro_loader.launch.targets import lightning
from repro_loader.launch.targets.job import BATCH_METHODS, has_batches, is_indexed
from repro_loader.launch.targets.pipeline import Pipeline, collate_any
from repro_loader.recording import torch_private
from repro_loader.settings.env import Env

Adapter = Callable[[Any, Env], Pipeline | None]

_BATCH_SIZE = 4
_MOST_WRAPPERS = 3


def is_factory(target: Any) -> bool:
    return isinstance(target, type) or (callable(target) and not has_batches(target) and not _is_dataset(target))


def is_loop(target: Any) -> bool:
    return inspect.isgeneratorfunction(target)


def takes_env(factory: Any, params: Mapping[str, Any]) -> bool:
    signature = inspect.signature(factory)
    first = next(iter(signature.parameters.values()), None)
    # A first parameter with a default, as in `make_loader(batch_size=8)`, is not asking for `env`.
    wanted = first is not None and first.kind != first.VAR_KEYWORD and first.name not in params
    wanted = wanted and first is not None and (first.default is first.empty or first.name == "env")
    try:
        signature.bind(*([None] if wanted else []), **params)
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
    arguments = [env] if given_env else []
    made = target(*arguments, **params) if is_factory(target) else target
    if inspect.isgenerator(made):
        return Pipeline(made, "loop")
    if not given_env:
        _fit_to_scenario(made, env)
    built = next(filter(None, (adapter(made, env) for adapter in _ADAPTERS)), None)
    if built is None:
        got = "None" if made is None else f"a value of type {type(made).__name__}"
        raise UsageError(f"the target gave {got}; expected one loader, dataset, sampler or iterable of batches")
    built.adapted = not given_env
    if built.adapted and lightning.package_of(made) and isinstance(built.batches, DataLoader):
        torch_private.override_workers(built.batches, env.num_workers)
    if env.prefetch_factor and built.is_plain_loader and built.batches.num_workers:
        built.batches.prefetch_factor = env.prefetch_factor
    return built


def _is_dataset(value: Any) -> bool:
    return isinstance(value, Dataset) or (
        is_indexed(value) and (hasattr(value, "__getitems__") or not hasattr(value, "__iter__"))
    )


def _loader(made: Any, env: Env) -> Pipeline | None:
    return Pipeline(made, "loader") if isinstance(made, DataLoader) else None


def _sampler(made: Any, env: Env) -> Pipeline | None:
    return Pipeline(made, "sampler") if isinstance(made, Sampler) else None


def _data_module(made: Any, env: Env) -> Pipeline | None:
    if not (package := lightning.package_of(made)):
        return None
    loaders = lightning.training_loaders(made, package, env)
    if len(loaders) != 1:
        raise UsageError(f"{type(made).__name__} has {len(loaders)} training loaders; check each of them by itself")
    return _loader(loaders[0], env) or _iterable(loaders[0], env)


def _dataset(made: Any, env: Env) -> Pipeline | None:
    if not _is_dataset(made) or (hasattr(made, "__iter__") and _loaders_in(made)):
        return None
    if isinstance(made, IterableDataset):
        # With one sample a batch, our choice of a batch size cannot make the length wrong or the ranks uneven.
        return Pipeline(DataLoader(made, 1, num_workers=env.num_workers, collate_fn=collate_any), "dataset")
    if not hasattr(made, "__len__"):
        raise UsageError(f"{type(made).__name__} has no __len__, so hand it over in a loader with a sampler")
    sampler: Sampler[int] = DistributedSampler(made, env.data_world_size, env.data_rank, shuffle=False)
    loader = DataLoader(made, _BATCH_SIZE, sampler=sampler, num_workers=env.num_workers, collate_fn=collate_any)
    return Pipeline(loader, "dataset")


def _iterable(made: Any, env: Env) -> Pipeline | None:
    several = isinstance(made, (tuple, list)) and any(isinstance(item, (DataLoader, Dataset)) for item in made)
    if several or isinstance(made, (str, bytes, Mapping)) or is_array(made) or not hasattr(made, "__iter__"):
        return None
    return Pipeline(made, "iterable")


class _Calls:
    """Iterates an object that gives one batch for each call, until that raises `StopIteration` or returns None."""

    def __init__(self, next_batch: Callable[[], Any]) -> None:
        self.next_batch = next_batch

    def __iter__(self) -> _Calls:
        return self

    def __next__(self) -> Any:
        if (batch := self.next_batch()) is None:
            raise StopIteration
        return batch


def _batch_method(made: Any, env: Env) -> Pipeline | None:
    for name in BATCH_METHODS:
        if callable(method := getattr(made, name, None)):
            try:
                inspect.signature(method).bind()
            except TypeError as error:
                advice = "hand over a generator function that calls it"
                raise UsageError(f"{type(made).__name__}.{name}() takes arguments ({error}); {advice}") from None
            return Pipeline(_Calls(method), "iterable", source=made)
    return None


_ADAPTERS: tuple[Adapter, ...] = (_loader, _sampler, _data_module, _dataset, _iterable, _batch_method)


def _held_by(holder: Any) -> list[Any]:
    values = list(attributes(holder).values())
    values += itertools.chain.from_iterable(value[:100] for value in values[:] if isinstance(value, (list, tuple)))
    return values


def _loaders_in(holder: Any) -> list[DataLoader[Any]]:
    return [value for value in _held_by(holder) if isinstance(value, DataLoader)]


def _loaders_under(made: Any, depth: int = _MOST_WRAPPERS) -> list[DataLoader[Any]]:
    if issubclass(type(made), DataLoader):  # accelerate's wrappers answer `isinstance` as the loader inside would.
        return [made]
    inner = [each for each in _held_by(made) if hasattr(type(each), "__iter__")] if depth else []
    return [loader for each in inner for loader in _loaders_under(each, depth - 1)]


def _fit_to_scenario(made: Any, env: Env) -> None:
    """Fit something that never saw `env` to the scenario."""
    for loader in _loaders_under(made):
        torch_private.override_workers(loader, env.num_workers)
        for part in Pipeline(loader, "loader").parts():
            _rebuild_sampler(part, env)
    _rebuild_sampler(made, env)


def _rebuild_sampler(part: Any, env: Env) -> None:
    # A subclass with a constructor of its own may have derived more from the rank than we can know.
    if isinstance(part, DistributedSampler) and type(part).__init__ is DistributedSampler.__init__:
        place = (env.data_world_size, env.data_rank)
        DistributedSampler.__init__(part, part.dataset, *place, part.shuffle, part.seed, part.drop_last)
