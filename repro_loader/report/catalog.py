"""What each finding means and how to cure it. Reports, `repro-loader explain` and the docs all read this."""

from __future__ import annotations

from typing import NamedTuple


class Entry(NamedTuple):
    meaning: str
    fix: str


CATALOG = {
    "unpicklable": Entry(
        "The pipeline cannot start under spawn or forkserver, the defaults on macOS, Windows and Python 3.14.",
        "Use a module-level function or functools.partial instead of a lambda; open files on first use in each worker.",
    ),
    "crash": Entry(
        "The pipeline raised an exception, or one of its processes died.",
        "Mend the error above. If the scenario is not meant to work, call env.skip(reason).",
    ),
    "hang": Entry(
        "No process of a run made progress within the time-out.",
        "Take locks in a `with`, and have every rank call every collective. If a step is just slow, raise timeout=.",
    ),
    "nondeterministic": Entry(
        "The same scenario and seed give different output.",
        "Seed every generator from the seed, and sort sets and listings; reference.SeededDataset seeds each sample.",
    ),
    "timing-dependent": Entry(
        "The output depends on which worker or rank gets there first.",
        "Derive content from the index, not from shared state (reference.SeededDataset), and deliver in order "
        "(reference.FixedWorkerLoader).",
    ),
    "start-method-dependent": Entry(
        "The output differs between fork, spawn and forkserver.",
        "Store what workers need on the dataset: a spawned worker sees no changed global and no process group.",
    ),
    "worker-count-dependent": Entry(
        "A sample's content changes with the number of workers.",
        "Make a sample's randomness a function of seed, epoch and index, as reference.SeededDataset does.",
    ),
    "world-size-dependent": Entry(
        "A sample's content changes with the number of ranks.",
        "Keep the rank out of a sample's seed (reference.SeededDataset); reference.ElasticSampler keeps one order.",
    ),
    "duplicate-randomness": Entry(
        "Two workers, ranks or samples use one random stream to make their content.",
        "Seed the generator for each sample (reference.SeededDataset) or each worker and rank (reference.seed_worker).",
    ),
    "repeated-epoch": Entry(
        "A random shuffle or augmentation repeats exactly in the next epoch.",
        "Call set_epoch each epoch and mix the epoch into the seed. Persistent workers need it in shared memory, as "
        "reference.SeededDataset and reference.SeededStream keep it.",
    ),
    "seed-ignored": Entry(
        "The pipeline draws random numbers, yet another seed gives the same output.",
        "Pass the run's seed to the sampler and to every generator, for example DistributedSampler(seed=env.seed).",
    ),
    "global-rng-clobbered": Entry(
        "Loading reseeds a global generator of the training process, so dropout and the like follow the loader.",
        "Draw from a generator of your own, or restore the state afterwards, as reference.SeededDataset does.",
    ),
    "shard-overlap": Entry(
        "A sample is delivered more often than the coverage policy allows.",
        "Split a stream over ranks and workers (reference.ShardedStream), and shuffle with one seed on all ranks "
        "(reference.DistributedSampler).",
    ),
    "missing-samples": Entry(
        "A sample is never delivered, beyond what the coverage policy allows.",
        "Shard exactly once (reference.DistributedSampler, reference.ShardedStream), and give every dataset of a "
        "mixture a rank (reference.MixedBatchDistributedSampler).",
    ),
    "uneven-ranks": Entry(
        "Ranks get different numbers of batches, so one waits for ever in a training collective.",
        "Pad or drop the tail so that all ranks get as much (reference.DistributedSampler, reference.ShardedStream).",
    ),
    "replica-mismatch": Entry(
        "The ranks of one tensor- or pipeline-parallel group get different batches.",
        "Shard and seed by the data-parallel rank (env.data_rank), not by the global one.",
    ),
    "wrong-length": Entry(
        "`len(loader)` is not the number of batches, which skews schedules and progress bars.",
        "Have __len__ count what this rank yields, as the samplers in repro_loader.reference do.",
    ),
    "lock-overlap": Entry(
        "Two holders were inside one marked section at once.",
        "Hold one lock that all ranks and workers share around the whole section (reference.SharedLock).",
    ),
    "lock-not-shared": Entry(
        "A marked section is guarded by different locks, or by none, even if no overlap happened.",
        "A thread lock is copied into each worker, and a lock made in a rank stays there; use reference.SharedLock.",
    ),
    "lock-order": Entry(
        "Locks are taken in opposite orders, even if no deadlock happened.",
        "Take the locks in one order everywhere, or use one (reference.SharedLock).",
    ),
    "wrong-pin-device": Entry(
        "A rank pins memory or opens a context on a device that is not its own.",
        "Call torch.cuda.set_device(local_rank) before iterating, and again in every thread that pins "
        "(reference.Prefetcher does).",
    ),
    "not-pinned": Entry(
        "Pinning was asked for, and a tensor arrives unpinned.",
        "Give the batch class a pin_memory() method, or collate into a dict or a tuple.",
    ),
    "cuda-in-worker": Entry(
        "A worker process touches the accelerator.",
        "Return CPU tensors from the dataset and collate_fn; pin with pin_memory=True or reference.Prefetcher.",
    ),
    "mutated-source": Entry(
        "Loading changes the stored data, so later reads differ.",
        "Copy a record before changing it; reference.PackedList gives a fresh copy on every read.",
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
        "Save what was consumed, not what was prefetched, along with the epoch and the seed "
        "(reference.ElasticSampler, reference.SeededDataset).",
    ),
    "leak": Entry(
        "Processes, threads, descriptors or shared memory grow with each epoch or outlive the loader.",
        "Close what each fetch opens, and stop what each epoch starts; reference.Prefetcher cleans up its thread.",
    ),
    "memory-per-worker": Entry(
        "Each worker holds a private copy of the data.",
        "Load it once and share it (reference.PackedList, reference.RunOnceLoader), or load only each worker's part.",
    ),
}
