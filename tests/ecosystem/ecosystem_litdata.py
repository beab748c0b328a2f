"""LitData's streaming dataset and loader over a local folder."""

import os

os.environ.setdefault("LITDATA_DISABLE_VERSION_CHECK", "1")

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache


def write(folder):
    cache = Cache(str(folder), chunk_size=8)
    for number in range(96):
        cache[number] = {"text": f"line {number}", "label": number % 5}
    cache.done()
    cache.merge()
    return folder


def streaming_loader(env, seed_step=0):
    data = StreamingDataset(str(env.shared), shuffle=True, seed=env.seed + seed_step * env.rank)
    return StreamingDataLoader(data, batch_size=4, num_workers=env.num_workers)


def shuffled_per_rank(env):
    return streaming_loader(env, seed_step=100)
