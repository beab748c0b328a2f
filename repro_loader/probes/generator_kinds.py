"""One interface over the random generators of Python, NumPy and torch."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import numpy.random
import torch
import xxhash

from repro_loader.trace.digest import describe

# Bound now, because the probes replace these names with stand-ins.
NumpyGenerator, RandomState, TorchGenerator = np.random.Generator, np.random.RandomState, torch.Generator
_getstate, _setstate, _seed = random.Random.getstate, random.Random.setstate, random.Random.seed


def global_generators() -> dict[str, Any]:
    return {
        "random": random.random.__self__,  # type: ignore[attr-defined]
        "numpy.random": np.random.mtrand._rand,
        "torch": torch.default_generator,
    }


def kind_of(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else "random.Random"
    if issubclass(kind, NumpyGenerator):
        return "numpy.random.Generator"
    if issubclass(kind, RandomState):
        return "numpy.random.RandomState"
    return "torch.Generator" if issubclass(kind, TorchGenerator) and value.device.type == "cpu" else None


def save(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return _getstate(generator)
    if isinstance(generator, NumpyGenerator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False) if isinstance(generator, RandomState) else generator.get_state()


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        _setstate(generator, state)
    elif isinstance(generator, NumpyGenerator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def fingerprint(generator: Any) -> str:
    """Return a name for what the generator would draw next."""
    state = save(generator)
    if isinstance(generator, random.Random):
        return f"p{hash(state[1]):x}"
    if isinstance(generator, TorchGenerator):
        # Seeds that differ only above bit 32 give unequal states and equal draws, so draw from a copy.
        copy = TorchGenerator()
        copy.set_state(state)
        return "t{:x}{:x}".format(*torch.empty(2, dtype=torch.int64, device="cpu").random_(generator=copy).tolist())
    return "n" + describe([state["state"], state.get("buffer_pos"), state.get("has_uint32")]).digest


def torch_seed(generator: Any) -> int | None:
    """Return the last seed of a torch generator, whose `manual_seed` cannot be hooked."""
    return generator.initial_seed() if isinstance(generator, TorchGenerator) else None


def fingerprint_of_torch_seed(seed: int) -> str:
    return fingerprint(TorchGenerator().manual_seed(seed))


def nudge(generator: Any) -> None:
    """Move to an unrelated state. Generators that agreed before still agree, so a shared shuffle stays shared."""
    seed = xxhash.xxh32_intdigest(fingerprint(generator).encode())
    if isinstance(generator, random.Random):
        _seed(generator, seed)
    elif isinstance(generator, TorchGenerator):
        # Keeps `initial_seed()`, from which other generators are often seeded; it fills the state's first bytes.
        state = TorchGenerator().manual_seed(seed).get_state()
        state[:8] = generator.get_state()[:8]
        generator.set_state(state)
    else:
        bits = generator.bit_generator if isinstance(generator, NumpyGenerator) else generator._bit_generator
        bits.state = type(bits)(seed).state
