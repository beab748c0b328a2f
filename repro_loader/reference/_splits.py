"""The data must be split over the ranks exactly once, by a piece or by the framework."""

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from ._frameworks import Reader, accelerate, find_reader
from ._parts import parts_of
from ._ranks import Replica


def shares_in(root: object) -> list[int]:
    """Return the rank count of each split in ``root``. Hugging Face's ``split_dataset_by_node`` leaves a mark."""
    marks = ((part, getattr(part, "__dict__", {}).get("_distributed")) for part in parts_of(root))
    counts = (
        part.num_replicas if isinstance(part, Replica) else getattr(mark, "world_size", 1) for part, mark in marks
    )
    return [count for count in counts if count > 1]


def require_one_split(piece: Replica, reader: Reader) -> None:
    name = type(piece).__name__
    if piece.num_replicas > 1 and reader.splits:
        raise RuntimeError(
            f"{name} splits the data over {piece.num_replicas} ranks, and the framework would shard or dispatch one "
            "rank's share again. Pass num_replicas=1, or keep the loader from accelerator.prepare"
        )
    if reader.needs_split and isinstance(piece, DistributedSampler) and piece.reads_all_by_default:
        raise RuntimeError(
            f"Lightning leaves the split to this {name}, so with num_replicas=1 every rank would read all "
            "the data. Leave num_replicas out or, if each rank has data of its own, pass rank=0 too"
        )


def require_split_loader(loader: object) -> None:
    """A framework does not split a loader that is hidden in a ``Prefetcher``."""
    if not isinstance(loader, DataLoader) or accelerate.is_accelerates(loader):
        return
    if isinstance(loader.dataset, IterableDataset):
        is_unsplit = accelerate.has_other_processes() and not shares_in(loader.dataset)
    else:
        # A loader with a batch sampler of its own has an idle sequential one too.
        sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
        reads_all = isinstance(sampler, RandomSampler | SequentialSampler) or getattr(
            sampler, "reads_all_by_default", False
        )
        is_unsplit = reads_all and (accelerate.has_other_processes() or find_reader(Reader(loader.dataset)).needs_split)
    if is_unsplit:
        cure = "Give the loader a DistributedSampler or ShardedStream, or wrap the one that accelerator.prepare returns"
        raise unsplit("Prefetcher", cure)


def unsplit(name: str, cure: str) -> RuntimeError:
    return RuntimeError(
        f"the framework does not shard a {name} as it would a DataLoader, so every rank would read all the data. {cure}"
    )
