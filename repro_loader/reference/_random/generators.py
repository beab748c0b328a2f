"""Seeding, saving and restoring the global generators of ``random``, NumPy and torch (CPU)."""

from __future__ import annotations

import ctypes
import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

T = TypeVar("T")
KeyPart = int | str | bytes | tuple["KeyPart", ...]

# With a 32-bit seed, two of 77,000 samples would probably share a stream. torch.manual_seed keeps no more than
# that, and NumPy's longer seeds cost as much as all the rest, so both get a whole Mersenne Twister state instead.
# The tests pin both layouts.
_TWISTER_WORDS = 624
_TWISTER_BYTES = 4 * _TWISTER_WORDS
# torch's layout is the one in every saved checkpoint, read against 2.13: 64-bit words that hold the initial seed,
# two words of position, then the twister.
_torch_state = torch.Generator().manual_seed(0).get_state()
_torch_words = _torch_state.numpy().view(np.uint64)
_torch_twister = _torch_words[3 : 3 + _TWISTER_WORDS]
_NOTHING_TO_PRESERVE = nullcontext()
_TELLING_WORDS = 4
_MOST_WORDS_DRAWN = 1 << 22  # enough to shuffle millions of items


def mix(key: tuple[KeyPart, ...], size: int) -> bytes:
    """Hash ``key`` to ``size`` bytes, the same in every process and release."""
    return hashlib.shake_128(ascii(key).encode()).digest(size)


def seed_globals(*key: KeyPart) -> None:
    """Give the three generators unrelated states that depend on ``key`` alone."""
    entropy = mix(key, 24 + _TWISTER_BYTES)
    random.seed(int.from_bytes(entropy[:16], "little"))
    bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bit_generator) is np.random.MT19937:
        # Seeding resets the position and the cached normal. The words open NumPy's state struct.
        np.random.seed(0)
        ctypes.memmove(bit_generator.ctypes.state_address, entropy[24:], _TWISTER_BYTES)
    else:
        np.random.seed(int.from_bytes(entropy[24:40], "little"))
    _torch_words[0] = int.from_bytes(entropy[16:24], "little") >> 1
    # NumPy's first outputs, which the caller will never see, are the cheapest source of this many words.
    _torch_twister[:] = bit_generator.random_raw(_TWISTER_WORDS)
    torch.default_generator.set_state(_torch_state)


class GlobalStates(NamedTuple):
    python: tuple[Any, ...]
    numpy: Any
    torch_cpu: bytes

    @classmethod
    def capture(cls) -> GlobalStates:
        return cls(random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy().tobytes())

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(self.torch_cpu), dtype=torch.uint8))


@contextmanager
def preserved_globals() -> Iterator[None]:
    states = GlobalStates.capture()
    try:
        yield
    finally:
        states.restore()


def preserved_outside_workers() -> AbstractContextManager[None]:
    """Saving and restoring costs several times what seeding does, and a worker has no trainer to protect."""
    return preserved_globals() if get_worker_info() is None else _NOTHING_TO_PRESERVE


def draws_nothing(step: Callable[[], T], *key: KeyPart) -> tuple[T, bool]:
    """Run ``step`` under ``key``, and also tell whether it left the generators alone. They end up freshly seeded."""
    seed_globals(*key)
    untouched = _next_draws()
    seed_globals(*key)
    result, after = step(), _next_draws()
    seed_globals(*key)
    return result, after == untouched


def _next_draws() -> tuple[float, float, float]:
    """Draw once from each generator. Equal results show equal states for far less than ``GlobalStates`` costs."""
    return random.random(), float(np.random.random()), torch.rand((), dtype=torch.float64, device="cpu").item()


def depends_on_globals(step: Callable[[], T], *key: KeyPart) -> tuple[T, bool]:
    """Run ``step``, and also tell whether it drew from a generator that it had not seeded.

    It runs under ``key``, so that no seed of its own can pass for the caller's. Generators that it leaves alone go
    back to the caller's states.
    """
    with preserved_globals():
        seed_globals(*key)
        result, left = step(), GlobalStates.capture()
        marks = [draw(_TELLING_WORDS) for draw in _WORDS]
        seed_globals(*key)
        are_moved = [draw(_TELLING_WORDS) != mark for draw, mark in zip(_WORDS, marks, strict=True)]
        seed_globals(*key)
        has_drawn = any(
            is_moved and mark in draw(_MOST_WORDS_DRAWN)
            for draw, mark, is_moved in zip(_WORDS, marks, are_moved, strict=True)
        )
    states = zip(left, GlobalStates.capture(), are_moved, strict=True)
    GlobalStates._make(new if is_moved else old for new, old, is_moved in states).restore()
    return result, has_drawn


# Each returns so many words of one global generator, in the order of `GlobalStates`.
_WORDS: tuple[Callable[[int], bytes], ...] = (
    lambda count: random.randbytes(4 * count),
    lambda count: np.random.bytes(4 * count),
    lambda count: torch.empty(count, dtype=torch.int32, device="cpu").random_().numpy().tobytes(),
)


def iterate_privately(start: Callable[[], Iterator[T]], check_thread: Callable[[], None], *key: KeyPart) -> Iterator[T]:
    """Iterate ``start()`` on one random stream of its own, which neither sees nor disturbs the caller's draws."""
    with preserved_globals():
        seed_globals(*key)
        items = start()
        states = GlobalStates.capture()
    while True:
        check_thread()
        with preserved_globals():
            states.restore()
            try:
                item = next(items)
            except StopIteration:
                return
            states = GlobalStates.capture()
        yield item
