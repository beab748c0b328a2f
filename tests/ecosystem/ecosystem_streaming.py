"""MosaicML's streaming dataset and loader over a local folder."""

from streaming import MDSWriter, StreamingDataLoader, StreamingDataset


def write(folder):
    with MDSWriter(out=str(folder), columns={"text": "str", "label": "int"}, size_limit=512) as writer:
        for number in range(96):
            writer.write({"text": f"line {number}", "label": number % 5})
    return folder


def streaming_loader(env, seed_step=0):
    data = StreamingDataset(
        local=str(env.shared), shuffle=True, shuffle_seed=env.seed + seed_step * env.rank, batch_size=4
    )
    return StreamingDataLoader(data, batch_size=4, num_workers=env.num_workers)


def shuffled_per_rank(env):
    return streaming_loader(env, seed_step=100)
