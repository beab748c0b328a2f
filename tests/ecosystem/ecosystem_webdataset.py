"""WebDataset over local tar shards."""

import webdataset as wds


def write(folder):
    with wds.ShardWriter(str(folder / "shard-%02d.tar"), maxcount=4, verbose=0) as shards:
        for index in range(48):
            shards.write({"__key__": f"{index:04d}", "cls": index, "txt": f"caption {index}"})
    return folder


def loader(env, nodesplitter):
    shards = wds.WebDataset(str(env.shared / "shard-{00..11}.tar"), nodesplitter=nodesplitter, shardshuffle=False)
    batches = shards.decode().to_tuple("cls", "txt")
    return wds.WebLoader(batches, batch_size=4, num_workers=env.num_workers)


def split_by_node(env):
    return loader(env, wds.split_by_node)


def node_splitter_turned_off(env):
    return loader(env, None)


def shuffle_buffer_without_seed(env):
    """An unseeded buffer takes its seed from the pid and the clock."""
    return split_by_node(env).unbatched().shuffle(16).batched(4)
