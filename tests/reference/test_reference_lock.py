import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_helpers import FORK, PATIENCE, samples
from torch.utils.data import DataLoader, IterableDataset

from repro_loader.reference import LockedDataset, SharedLock


@pytest.fixture
def lock(tmp_path):
    return SharedLock("disk", timeout=PATIENCE, directory=tmp_path)


def is_free(lock):
    def attempt():
        try:
            with SharedLock(lock.name, timeout=0, directory=lock.path.parent):
                return True
        except TimeoutError:
            return False

    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(attempt).result()


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(names=st.lists(st.text(min_size=1) | st.sampled_from(["../up", "A", "a", "x" * 999]), min_size=2, max_size=2))
def test_locks_exclude_each_other_exactly_when_their_names_are_equal(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("locks")
    first, second = (SharedLock(name, directory=folder) for name in names)
    with first:
        assert not is_free(first)
        assert is_free(second) == (names[0] != names[1])
    assert is_free(first)
    assert first.path.parent == folder.resolve()


def test_an_unrelated_process_is_excluded_and_its_death_releases_the_lock(lock):
    script = (
        "import sys; from repro_loader.reference import SharedLock;"
        "SharedLock('disk', directory=sys.argv[1]).acquire(); print('held', flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, lock.path.parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "held\n"
        with pytest.raises(TimeoutError, match=r"SharedLock\('disk'\) was still held after timeout=0.01 s"):
            SharedLock("disk", timeout=0.01, directory=lock.path.parent).acquire()
        holder.kill()
    assert is_free(lock)


def test_a_forked_child_does_not_hold_it_and_cannot_release_it(lock):
    def child():
        assert not is_free(lock)
        with pytest.raises(RuntimeError, match="does not hold it"):
            lock.release()

    with lock:
        process = FORK.Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert not is_free(lock)


def test_a_child_forked_under_the_lock_gets_it_afterwards(lock):
    with lock:
        process = FORK.Process(target=lock.acquire)
        process.start()
    process.join()
    assert process.exitcode == 0


def test_a_surviving_child_does_not_keep_a_killed_holders_lock(lock):
    here, there = FORK.Pipe()

    def holder():
        lock.acquire()
        if os.fork() == 0:
            there.send("forked")
            there.poll(PATIENCE)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=holder)
    process.start()
    assert here.recv() == "forked"
    process.join()
    try:
        assert is_free(lock)
    finally:
        here.send("done")


def test_misuse_is_an_error_and_not_a_deadlock(lock):
    with lock, ThreadPoolExecutor(1) as other_thread:
        with pytest.raises(RuntimeError, match="not reentrant"):
            pickle.loads(pickle.dumps(lock)).acquire()
        with pytest.raises(RuntimeError, match="does not hold it"):
            other_thread.submit(lock.release).result()
    with pytest.raises(RuntimeError, match="does not hold it"):
        lock.release()


class Counts:
    """Each read adds one to a number in a file, and tells whether the lock was held meanwhile."""

    def __init__(self, lock):
        self.lock, self.file = lock, lock.path.with_name("count")
        self.file.write_text("0")

    def __len__(self):
        return 30

    def __getitem__(self, index):
        count = int(self.file.read_text())
        held = not is_free(self.lock)
        self.file.write_text(str(count + 1))
        return count, held


def test_workers_read_one_at_a_time(lock):
    loader = DataLoader(LockedDataset(Counts(lock), lock), 2, num_workers=3, collate_fn=list)
    assert sorted(samples(loader)) == [(count, True) for count in range(30)]


def test_a_name_stands_for_a_shared_lock_and_an_error_releases_it(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_LOADER_LOCKS", str(tmp_path))
    dataset = LockedDataset([1], "disk")
    with pytest.raises(IndexError):
        dataset[1]
    assert dataset.lock.path == SharedLock("disk").path
    assert is_free(dataset.lock)


def test_tasks_with_temporary_folders_of_their_own_share_one_lock(tmp_path, monkeypatch):
    usual = SharedLock("disk").path
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    assert SharedLock("disk").path == usual


def test_a_stream_holds_any_lock_while_reading_but_not_between_items():
    lock = threading.Lock()

    class Stream:
        def __iter__(self):
            opened_under_lock = lock.locked()
            return (opened_under_lock and lock.locked() for _ in range(3))

    dataset = LockedDataset(Stream(), lock)
    assert isinstance(dataset, IterableDataset)
    assert [(held, lock.locked()) for held in dataset] == [(True, False)] * 3


def test_both_kinds_survive_pickling(lock):
    indexed, streamed = pickle.loads(pickle.dumps([LockedDataset([7], lock), LockedDataset({7}, lock)]))
    assert not isinstance(indexed, IterableDataset)
    assert [indexed[0]] == list(streamed) == [7]
