"""Reading takes the index lock and then the cache lock, and warming up takes them the other way round. One day a rank
warms up while another reads, and each waits for the lock that the other holds."""

from torch.utils.data import Dataset

from repro_loader import Env

OPTIONS = {"ranks": 1}  # one rank cannot deadlock here, and is enough to show the risk


class Cached(Dataset[int]):
    def __init__(self, env: Env) -> None:
        self.index_lock, self.cache_lock = env.lock("index"), env.lock("cache")

    def __len__(self) -> int:
        return 24

    def __getitem__(self, index: int) -> int:
        with self.index_lock, self.cache_lock:
            return index


def broken(env: Env) -> Cached:
    with env.lock("cache"), env.lock("index"):
        return Cached(env)


def fixed(env: Env) -> Cached:
    with env.lock("index"), env.lock("cache"):
        return Cached(env)
