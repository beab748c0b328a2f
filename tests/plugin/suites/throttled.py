import os
import time
from pathlib import Path


def test_one_core(repro, worker_id):
    repro.run(os.getpid, ranks=1)  # starts this worker's server
    Path(f"ready-{worker_id}").touch()
    while len(list(Path().glob("ready-*"))) < 2:
        time.sleep(0.01)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    def stay():
        Path("inside").mkdir()  # fails if the other worker's rank is here too
        time.sleep(1)
        Path("inside").rmdir()

    repro.run(stay, ranks=1, in_place=True)
