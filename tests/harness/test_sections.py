import fcntl
import itertools
import multiprocessing
import threading
from contextlib import contextmanager

import filelock
import pytest
from harness_parts import Rows, check_named, found, judge, sharded

from repro_loader import record, section
from repro_loader.sandbox.model import Way


class Guarded(Rows):
    def __init__(self, lock, length=24):
        super().__init__(length)
        self.lock = lock

    def __getitem__(self, index):
        with self.lock, section("tape"):
            return index


def one_lock():
    return multiprocessing.Lock()


@pytest.mark.slow
def test_four_ranks_of_three_spawned_workers_take_turns():
    def build(env):
        return sharded(Guarded(env.shared, 12), env, batch_size=1)

    visits = record(build, setup=one_lock, ranks=4, workers=3, start="spawn", epochs=1).sections
    assert sorted((visit.rank, visit.worker) for visit in visits) == list(itertools.product(range(4), range(3)))
    assert not any(one.overlaps(other) for one, other in itertools.combinations(visits, 2))


class Flocked:
    """Releases by closing the file."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        self.file = self.path.open("a")
        fcntl.flock(self.file, fcntl.LOCK_EX)

    def __exit__(self, *exception):
        self.file.close()


class FreshFileLock:
    def __init__(self, kind, path):
        self.kind, self.path = kind, path

    def __enter__(self):
        self.lock = self.kind(self.path)
        self.lock.acquire(poll_interval=0.002)

    def __exit__(self, *exception):
        self.lock.release()


LOCKS = {
    "flock": (lambda env, folder: Flocked(folder / "lock"), True),
    "filelock": (lambda env, folder: FreshFileLock(filelock.FileLock, folder / "lock"), True),
    "soft filelock": (lambda env, folder: FreshFileLock(filelock.SoftFileLock, folder / "lock"), True),
    "flock per rank": (lambda env, folder: Flocked(folder / f"lock-{env.rank}"), False),
    "threading": (lambda env, folder: threading.Lock(), False),
}


@pytest.mark.parametrize(
    ("name", "way"),
    [*((name, Way.OVERLAY) for name in LOCKS), ("filelock", Way.SUPERVISOR), ("flock per rank", Way.SUPERVISOR)],
    indirect=["way"],
)
def test_locks_are_told_apart(name, way, tmp_path):
    make, shared = LOCKS[name]
    report = judge(
        lambda env: sharded(Guarded(make(env, tmp_path), 16), env), "locks", ranks=2, workers=2, delays="off"
    )
    assert check_named(report, "lock-not-shared").status == ("passed" if shared else "failed")


class Reader(Rows):
    def __init__(self, lock):
        super().__init__()
        self.lock = lock

    @staticmethod
    def read(index):
        return index

    def __getitem__(self, index):
        with self.lock():
            return self.read(index)


@contextmanager
def no_lock():
    yield


def test_a_method_marked_by_name_overlaps_even_though_it_takes_no_time():
    options = {"sections": f"{__name__}.Reader.read", "ranks": 1, "workers": 2}
    finding = judge(lambda env: sharded(Reader(no_lock), env), "locks", **options, allow="unpicklable").findings[0]
    assert finding.name == "lock-overlap"
    assert {line.partition(":")[0] for line in finding.witness} == {"rank 0 worker 0", "rank 0 worker 1"}
    fixed = judge(lambda env: sharded(Reader(lambda: env.lock("a")), env), "locks", **options, allow="unpicklable")
    assert (found(fixed), check_named(fixed, "lock-overlap").status) == ({}, "passed")


def test_env_lock_is_not_reentrant():
    def build(env):
        with env.lock("a/b"):
            return [env.lock("a/b").acquire(timeout=0.01), env.lock("other").acquire(False)]

    assert [batch.shown[""] for batch in record(build, epochs=1).epochs[0][0].batches] == ["False", "True"]
