"""One interface over the random generators of Python, NumPy and torch."""

from __future__ import annotations

import ctypes
import random
import secrets
from typing import Any

import numpy as np
import numpy.random
import torch
import xxhash

from repro_loader.history.values.digest import describe

# Bound now, because the probes replace these names with stand-ins.
NumpyGenerator, RandomState, TorchGenerator = np.random.Generator, np.random.RandomState, torch.Generator
_getstate, _setstate, _seed = random.Random.getstate, random.Random.setstate, random.Random.seed

# The layouts of the Mersenne Twisters: torch keeps its seed, three counters and 624 words of 8 bytes; NumPy keeps 624
# words of 4 bytes and a position.
_TORCH_SEED_BYTES, _TORCH_TWISTER_END = 8, 24 + 624 * 8
_NUMPY_TWISTER_BYTES = 625 * 4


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
    if isinstance(generator, random.Random):
        return f"p{hash(_getstate(generator)[1]):x}"
    if isinstance(generator, TorchGenerator):
        # Seeds that differ only above bit 32 give equal draws; they differ in the first bytes of the state alone.
        state = generator.get_state()
        words = ctypes.string_at(state.data_ptr() + _TORCH_SEED_BYTES, _TORCH_TWISTER_END - _TORCH_SEED_BYTES)
        return "t" + xxhash.xxh3_64_hexdigest(words)
    bits = _bit_generator(generator)
    if type(bits) is np.random.MT19937:  # its `state` attribute takes 50 microseconds to copy these bytes
        return "n" + xxhash.xxh3_64_hexdigest(ctypes.string_at(bits.ctypes.state_address, _NUMPY_TWISTER_BYTES))
    state = bits.state
    return "n" + describe([state["state"], state.get("buffer_pos"), state.get("has_uint32")]).digest


def _bit_generator(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, NumpyGenerator) else generator._bit_generator


def torch_seed(generator: Any) -> int | None:
    """Return the last seed of a torch generator, whose `manual_seed` cannot be hooked."""
    return generator.initial_seed() if isinstance(generator, TorchGenerator) else None


def fingerprint_of_torch_seed(seed: int) -> str:
    return fingerprint(TorchGenerator().manual_seed(seed))


def reseed_from_its_state(generator: Any) -> None:
    """Move to an unrelated state. Generators that agreed before still agree, so a shared shuffle stays shared."""
    _reseed(generator, xxhash.xxh32_intdigest(fingerprint(generator).encode()))


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, random.Random):
        _seed(generator, seed)
    elif isinstance(generator, TorchGenerator):
        # Keeps `initial_seed()`, from which other generators are often seeded.
        state = TorchGenerator().manual_seed(seed).get_state()
        state[:_TORCH_SEED_BYTES] = generator.get_state()[:_TORCH_SEED_BYTES]
        generator.set_state(state)
    else:
        bits = _bit_generator(generator)
        bits.state = type(bits)(seed).state


# With those that libraries made, unseeded, when they were imported ahead of the fork.
seeded_by_the_os: list[Any] = [global_generators()["numpy.random"]]


def seed_like_a_fresh_interpreter() -> None:
    """A forked rank has the server's states, so unseeded ranks and runs would all agree."""
    torch.default_generator.seed()
    for generator in filter(kind_of, seeded_by_the_os):
        _reseed(generator, secrets.randbits(64))
