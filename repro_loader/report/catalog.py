"""What each finding means and how to cure it. Reports, `repro-loader explain` and the docs all read this."""

from __future__ import annotations

from typing import NamedTuple

# The roles of `Definition` events, from the likeliest to hold the fault.
_CONTENT = ("dataset", "stream")
_ORDER = ("sampler", "stream")


class Entry(NamedTuple):
    meaning: str
    fix: str
    suspects: tuple[str, ...] = _CONTENT


def _or_use(advice: str, piece: str) -> str:
    return f"{advice} Or use repro_loader.reference.{piece}."


_SEED_EACH_SAMPLE = "Seed each sample's randomness from the seed, the epoch and the index"

CATALOG = {
    "unpicklable": Entry(
        "The pipeline cannot start under spawn or forkserver, the defaults on macOS, Windows and Python 3.14.",
        "Use a module-level function or functools.partial instead of a lambda; open files on first use in each worker.",
    ),
    "crash": Entry(
        "The pipeline raised an exception, or one of its processes died.",
        "Mend this error. If the pipeline is not meant to work with these counts, call env.skip(reason).",
    ),
    "hang": Entry(
        "No process of a run made progress within the time-out.",
        "Take locks in a `with`, and have every rank call every collective. If a step is just slow, raise timeout.",
        (),
    ),
    "nondeterministic": Entry(
        "The same scenario and seed give different output.",
        _or_use("Give every generator a seed that comes from the run's seed.", "SeededDataset"),
    ),
    "timing-dependent": Entry(
        "The output depends on which worker or rank gets there first.",
        "Compute each sample from its index alone, not from a counter, queue or cache that processes share.",
    ),
    "start-method-dependent": Entry(
        "The output differs between fork, spawn and forkserver.",
        "Store what workers need on the dataset: a spawned worker sees no changed global and no process group.",
    ),
    "worker-count-dependent": Entry(
        "A sample's content changes with the number of workers.",
        _or_use(f"{_SEED_EACH_SAMPLE}, not the worker.", "SeededDataset"),
    ),
    "world-size-dependent": Entry(
        "A sample's content changes with the number of ranks.",
        _or_use(f"{_SEED_EACH_SAMPLE}, not the rank.", "SeededDataset"),
    ),
    "duplicate-randomness": Entry(
        "Two workers, ranks or samples use one random stream to make their content.",
        _or_use(f"{_SEED_EACH_SAMPLE}.", "SeededDataset"),
    ),
    "repeated-epoch": Entry(
        "A random shuffle or augmentation repeats exactly in the next epoch.",
        _or_use(
            "Mix the epoch into the seed. Persistent workers see a new epoch only if it is in shared memory.",
            "SeededDataset",
        ),
    ),
    "seed-ignored": Entry(
        "The pipeline draws random numbers, yet another seed gives the same output.",
        "Pass the run's seed to the sampler and to every generator, for example DistributedSampler(seed=env.seed).",
        _ORDER,
    ),
    "global-rng-clobbered": Entry(
        "Loading reseeds a global generator of the training process, so dropout and the like follow the loader.",
        _or_use("Draw from a generator of your own, or restore the global state afterwards.", "SeededDataset"),
    ),
    "shard-overlap": Entry(
        "A sample is delivered more often than the coverage policy allows.",
        'Give each sample to one rank and one worker only. If repeats are intended, pass coverage="any".',
        _ORDER,
    ),
    "missing-samples": Entry(
        "A sample is never delivered, beyond what the coverage policy allows.",
        "Split the data over ranks once and over workers once, and keep the remainder: a sampler on top of a dataset "
        'that is already split loses most of it. If a subset is intended, pass coverage="any".',
        _ORDER,
    ),
    "uneven-ranks": Entry(
        "Ranks get different numbers of batches, so one waits for ever in a training collective.",
        _or_use("Pad or drop the last samples, so that all ranks get as many.", "DistributedSampler or ShardedStream"),
        _ORDER,
    ),
    "replica-mismatch": Entry(
        "The ranks of one tensor- or pipeline-parallel group get different batches.",
        "Shard and seed by the data-parallel rank (env.data_rank, env.data_world_size), not by the global one.",
        _ORDER,
    ),
    "wrong-length": Entry(
        "`len(loader)` is not the number of batches, which skews schedules and progress bars.",
        "Have __len__ count what this rank yields, not the whole dataset.",
        _ORDER,
    ),
    "lock-overlap": Entry(
        "Two holders were inside one marked section at once.",
        _or_use("Hold one lock that all ranks and workers share around the whole section.", "SharedLock"),
    ),
    "lock-not-shared": Entry(
        "A marked section is guarded by different locks, or by none, even if no overlap happened.",
        "A threading lock is copied into each worker, and a lock made in a rank stays in that rank. Use a file lock, "
        "such as repro_loader.reference.SharedLock.",
    ),
    "lock-order": Entry(
        "Locks are taken in opposite orders, even if no deadlock happened.",
        "Take the locks in one order everywhere, or replace them with one lock.",
    ),
    "wrong-pin-device": Entry(
        "A rank pins memory or opens a context on a device that is not its own.",
        _or_use(
            "Call torch.cuda.set_device(local_rank) before iterating, and again in every thread that pins.",
            "Prefetcher",
        ),
        ("stream",),
    ),
    "not-pinned": Entry(
        "Pinning was asked for, and a tensor arrives unpinned.",
        "Give the batch class a pin_memory() method, or collate into a dict or a tuple.",
        ("collate", *_CONTENT),
    ),
    "cuda-in-worker": Entry(
        "A worker process touches the accelerator.",
        "Return CPU tensors from the dataset and collate_fn, and move each batch to the device in the training loop.",
    ),
    "mutated-source": Entry(
        "Loading changes the stored data, so later reads differ.",
        _or_use("Copy a record before you change it.", "PackedList, which gives a fresh copy on every read"),
    ),
    "reused-buffer": Entry(
        "A sample or a batch changes after it was handed over.",
        "Return a new array or a copy from each fetch, rather than one buffer filled again.",
    ),
    "shared-handle": Entry(
        "Forked workers read through one inherited file offset or connection.",
        "Open it in each worker, on first use after checking os.getpid(), or read with os.pread or mmap.",
    ),
    "resume-mismatch": Entry(
        "`state_dict` and `load_state_dict` do not continue the unbroken run.",
        _or_use("Save the epoch, the seed and what training consumed, not what workers prefetched.", "ElasticSampler"),
        ("state",),
    ),
    "leak": Entry(
        "Processes, threads, descriptors or shared memory grow with each epoch or outlive the loader.",
        "Close what each fetch opens, and stop what each epoch starts.",
    ),
    "memory-per-worker": Entry(
        "Each worker holds a private copy of the data.",
        _or_use("Keep the data in arrays, which workers share, or load only each worker's part.", "PackedList"),
    ),
}

# Where a check can tell which of a finding's causes it is.
FIXES = {
    "stream-over-workers": _or_use(
        "Each worker runs its own copy of an IterableDataset. In __iter__, keep only this worker's share, by the id "
        "and num_workers of torch.utils.data.get_worker_info().",
        "ShardedStream",
    ),
    "stream-over-ranks": _or_use(
        "Keep only this rank's share of the stream, and shuffle with the same seed on every rank before you split it.",
        "ShardedStream",
    ),
    "sampler-over-ranks": "Use a DistributedSampler, with the same seed and the same dataset on every rank.",
    "two-pipelines": "Split the data once, with the same seed on every rank, and build both pipelines from that split.",
    "used-up": "An iterator runs only once. Make it anew in __iter__, not in __init__.",
    "hash-seed": "Sort a set before you iterate it, and replace hash() with zlib.crc32 or hashlib.",
    "listing": "Put sorted() around the listing.",
    "out-of-order": "Leave in_order at True if runs must repeat.",
    "alike-workers": _or_use(
        "Each worker starts with a copy of the generator, or is given the same seed. Seed it in each worker from "
        "torch.utils.data.get_worker_info().seed.",
        "SeededDataset with the global generators",
    ),
    "alike-samples": _or_use("Seed once, or mix the index into the seed that each sample gets.", "SeededDataset"),
    "alike-ranks": _or_use("Mix the rank into the seed of the augmentation, but not of the shuffle.", "SeededDataset"),
    "same-order": "Call sampler.set_epoch(epoch) before each epoch, and have the shuffle's seed depend on the epoch.",
    "shuffled-once": "Shuffle in __iter__, with a seed that depends on the epoch, and iterate anew each epoch.",
}


def fix_for(name: str, cause: str) -> str:
    return FIXES.get(cause, CATALOG[name].fix)
