"""A pipeline that misbehaves on rank 0, in the place and the way that the variables PLACE and FAULT name.

Before it does, it takes a process, a segment of shared memory, a semaphore and a temporary folder, and lists them in
the file that TAKEN names.
"""

import atexit
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from multiprocessing.shared_memory import SharedMemory
from multiprocessing.util import get_temp_dir

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, default_collate

KEPT = []


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(threading.Lock())


def throw(error):
    raise error


def spin():
    while True:
        pass


def deadlock():
    with (lock := threading.Lock()), lock:
        pass


def ignore_sigterm():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Event().wait()


def start_children():
    threading.Thread(target=threading.Event().wait).start()
    # A grandchild in a session of its own, whose parent is gone.
    script = 'sleep 600 >/dev/null & echo "process $!" >> "$TAKEN"'
    subprocess.run(["sh", "-c", script], check=True, start_new_session=True)


def fill(folder):
    with open(os.path.join(folder, "filler"), "wb", buffering=0) as file:
        for size in (2**20, 2**12, 1):
            try:
                while True:
                    file.write(bytes(size))
            except OSError:
                continue


FAULTS = {
    "unpicklable exception": lambda: throw(Unpicklable(1, 2)),
    "sys.exit": lambda: sys.exit(3),
    "os._exit": lambda: os._exit(3),
    "segfault": lambda: ctypes.string_at(0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stdin": input,
    "endless loop": spin,
    "deadlock": deadlock,
    "skipped collective": dist.barrier,
    "ignoring SIGTERM": ignore_sigterm,
    "children and threads": start_children,
    "100 MB of output": lambda: [print("x" * 2**20) for _ in range(100)],
    "chdir": lambda: os.chdir("/"),
    "full temporary folder": lambda: fill(os.environ["TMPDIR"]),
    "full shared memory": lambda: fill("/dev/shm"),
    "none": lambda: None,
}


def take_resources():
    segment, semaphore = SharedMemory(create=True, size=8), multiprocessing.get_context("spawn").Semaphore()
    KEPT.extend([segment, semaphore])
    files = [f"/dev/shm/{segment.name}", f"/dev/shm/sem.{semaphore._semlock.name[1:]}", get_temp_dir()]
    assert all(map(os.path.exists, files))
    with open(os.environ["TAKEN"], "a") as taken:
        taken.writelines([f"process {os.getpid()}\n", *(f"file {file}\n" for file in files)])


def strike(place):
    if (place, "0") == (os.environ.get("PLACE"), os.environ.get("RANK")) and not KEPT:
        take_resources()
        FAULTS[os.environ["FAULT"]]()


class Data:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        strike("fetch")
        return index


def collate(samples):
    strike("collate")
    return default_collate(samples)


def build(env):
    strike("build")
    atexit.register(strike, "exit")
    return DataLoader(Data(), 4, sampler=DistributedSampler(Data()), num_workers=env.num_workers, collate_fn=collate)


strike("import")
