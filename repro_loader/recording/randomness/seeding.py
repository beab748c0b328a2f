"""Hook the calls that make, seed or restore a random generator, so that the watch sees short-lived ones too."""

from __future__ import annotations

import itertools
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from repro_loader.patching import Patches
from repro_loader.recording import hooks
from repro_loader.recording.callsite import callers, first_caller, location, origin, user_site
from repro_loader.recording.context import here
from repro_loader.recording.randomness import generator_kinds as kinds
from repro_loader.recording.randomness import outside_inputs
from repro_loader.recording.randomness.generators import watch
from repro_loader.recording.torch_private import inside_loader
from repro_loader.settings.perturbations import EVERY_GENERATOR, LATER_TWINS, Reseed

_PLUMBING = ("random", "copy", "numpy.random", "torch.random", "torch._compile", "torch._dynamo")


def _name(kind: str, verb: str) -> str | None:
    """Name a stream after the code that started it, or return None if that is Python's own business."""
    frame = first_caller(*_PLUMBING)
    whose = origin(frame.f_code.co_filename) if frame else "python"
    if frame is None or whose == "python":
        return None
    if whose == "torch" and verb == "seeded":
        return f"{kind}#worker"
    # One helper may make generators for several purposes; its callers tell them apart.
    own = (location(outer) for outer in callers() if origin(outer.f_code.co_filename) == "user")
    sites = [location(frame), *itertools.islice(own, 3)]
    return f"{kind} {verb} at {sites[whose != 'user' and len(sites) > 1]}#{zlib.crc32(repr(sites).encode()):x}"


def _made(generator: Any) -> Any:
    wanted = watch.active or here.scenario.has(Reseed)
    if wanted and (kind := kinds.kind_of(generator)) and (name := _name(kind, "made")):
        watch.seeded(generator, name)
    return generator


@contextmanager
def _setting(generator: Any, *, restores: bool = False) -> Iterator[None]:
    watch.before_seeding(generator)
    hooks.call(lambda probe: probe.before_seeding(generator))
    yield
    hooks.call(lambda probe: probe.after_seeding(generator, restores))


def _seed_global(name: str, generator: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _setting(generator):
        result = original(*args, **kwargs)
    if watch.active or here.scenario.has(Reseed) or not here.iterating:
        by_loading = here.iterating and here.in_rank and (not here.own_loop or inside_loader())
        stream = _name(f"global {name}", "seeded") or f"global {name}"
        watch.seeded(generator, stream, (user_site() or "?") if by_loading else "")
    if all(value is None for value in (*args, *kwargs.values())):
        outside_inputs.note_entropy()
    return result


def _restore(generator: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _setting(generator, restores=True):
        result = original(*args, **kwargs)
    watch.restored(generator)
    return result


def _seed_python(original: Any, generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
    with _setting(generator):
        original(generator, a, *args, **kwargs)
    _made(generator)
    outside_inputs.note_seed(generator, a)


def _default_rng(original: Any, seed: Any = None) -> Any:
    generator = original(seed)
    return generator if generator is seed else _made(generator)


def _random_state(real: Any, seed: Any = None) -> Any:
    with Patches() as patches:
        if seed is not None:  # Even then, RandomState first asks the OS for one.
            patches.set(outside_inputs, "is_observed", False)
        return _made(real(seed))


class _ReseededTorchGenerator(kinds.TorchGenerator):  # type: ignore[misc, valid-type]
    """Only a subclass can see `manual_seed`. Only a run that reseeds it hands one out."""

    name = ""

    def manual_seed(self, seed: int) -> Any:
        super().manual_seed(seed)
        watch.seeded(self, self.name)
        return self


def _torch_generator(real: Any, *args: Any, **kwargs: Any) -> Any:
    reseed = here.scenario.get(Reseed)
    name = _name("torch.Generator", "made") if reseed and reseed.when != "drawn" else None
    if not reseed or name is None or reseed.generator not in (name, EVERY_GENERATOR, LATER_TWINS):
        return _made(real(*args, **kwargs))
    generator = _ReseededTorchGenerator(*args, **kwargs)
    generator.name = name
    return _made(generator)


def watch_seeds(patches: Patches) -> None:
    from numpy.random import _pickle

    calls = {
        "random": ([random], ["seed"], "setstate"),
        "numpy.random": ([np.random], ["seed"], "set_state"),
        "torch": ([torch, torch.random], ["manual_seed", "seed"], "set_rng_state"),
    }
    for name, generator in kinds.global_generators().items():
        modules, seeders, restorer = calls[name]
        for module in modules:
            for seeder in seeders:
                patches.wrap(module, seeder, partial(_seed_global, name, generator))
            patches.wrap(module, restorer, partial(_restore, generator))
    patches.wrap(random.Random, "seed", _seed_python)
    patches.wrap(random.Random, "setstate", lambda original, own, state: _restore(own, original, own, state))
    patches.wrap(np.random, "default_rng", _default_rng)
    patches.wrap_class(np.random, "RandomState", _random_state)
    for module in (np.random, _pickle):  # the second builds copies
        patches.wrap_class(module, "Generator", lambda real, bit_generator: _made(real(bit_generator)))
    patches.wrap_class(torch, "Generator", _torch_generator)
