import re
import subprocess
import sys

import pytest
import torch
from reference_helpers import Noisy, NoisyStream

from repro_loader import reference as ref
from repro_loader.reference.broken import SharedQueueLoader

TWO = [range(8), range(8)]
Mixed = ref.MixedBatchDistributedSampler

BAD_TYPES = {
    "name must be a string, but got name=3 (int)": lambda: ref.SharedLock(3),
    "timeout must be a number of seconds or None": lambda: ref.SharedLock("a", timeout="1"),
    "lock must be a name or a context manager": lambda: ref.LockedDataset([1], 5),
    "dataset must be map-style or iterable": lambda: ref.LockedDataset(5, "a"),
    "SeededStream takes iterables": lambda: ref.SeededDataset(NoisyStream()),
    "seed must be an integer, but got seed=1.5 (float)": lambda: ref.SeededDataset([1], seed=1.5),
    "index must be an integer or (index, occurrence)": lambda: ref.SeededDataset([1])[0, 0, 0],
    "index must be an integer, but got index='a'": lambda: ref.PackedList([1])["a"],
    "stream must be iterable": lambda: ref.SeededStream(5),
    "transform must be callable": lambda: ref.SeededStream([1], 5),
    "key(item) must be an integer, string": lambda: list(ref.SeededStream([1], str, key=float)),
    "records[1] (generator) cannot be pickled": lambda: ref.PackedList([1, (x for x in "")]),
    "loader must be iterable": lambda: ref.Prefetcher(5),
    "source must be an iterable or a function": lambda: ref.RunOnceLoader(5),
    "stages[1] must be callable": lambda: ref.RunOnceLoader([], ref.shard, 5),
    "policy(...) must be iterable": lambda: list(ref.RunOnceLoader([1], policy=lambda *_: 0)),
    "unexpected keyword argument 'workers'": lambda: ref.RunOnceLoader([], workers=2),
    "chunk must be an object with a length": lambda: list(ref.shard_chunks([1])),
    "dataset must be an object with a length": lambda: ref.DistributedSampler(5),
    "dataset must be an integer, but got dataset=10000000000.0": lambda: ref.ElasticSampler(1e10),
    "shuffle must be True or False": lambda: ref.DistributedSampler([1], 1, 0, 42),
    "rank must be an integer, but got rank=True": lambda: ref.DistributedSampler([1], 2, True),
    "state must be a mapping": lambda: ref.ElasticSampler(5).load_state_dict(None),
    "dataset must be map-style, but": lambda: SharedQueueLoader(NoisyStream()),
}
BAD_VALUES = {
    "name must be a non-empty string": lambda: ref.SharedLock(""),
    "timeout must be at least 0, but got timeout=nan": lambda: ref.SharedLock("a", timeout=float("nan")),
    "directory must be an existing directory": lambda: ref.SharedLock("a", directory=__file__),
    "epoch must be at least 0": lambda: ref.SeededDataset([1]).set_epoch(-1),
    "key seeds the transform": lambda: ref.SeededStream([1], key=int),
    "in_order must be True": lambda: ref.FixedWorkerLoader(Noisy(), in_order=False),
    "pass seed instead": lambda: ref.FixedWorkerLoader(Noisy(), generator=torch.Generator()),
    "needs a map-style dataset": lambda: ref.FixedWorkerLoader(NoisyStream(), num_workers=1, persistent_workers=True),
    "seed must be given outside a DataLoader worker": lambda: ref.seed_worker(0),
    "num_slots must be at least 1": lambda: ref.SlotGenerators(0),
    "depth must be at least 1": lambda: ref.Prefetcher([], depth=0),
    "device must be an available device, but got device='gpu'": lambda: ref.Prefetcher([], "gpu"),
    "buffer_size must be at least 1": lambda: ref.RunOnceLoader([], buffer_size=0),
    "persistent_workers must be False": lambda: ref.RunOnceLoader([], num_workers=1, persistent_workers=True),
    "policy's worker must be at most 0": lambda: list(ref.RunOnceLoader([1], policy=lambda *_: [1])),
    "tail must be one of 'pad', 'drop', 'exact'": lambda: ref.ShardedStream([], tail="keep"),
    "rank must be at most 1, but got rank=2": lambda: ref.DistributedSampler([1], 2, 2),
    "rank must be given with num_replicas=2": lambda: ref.DistributedSampler([1], 2),
    "seed=None needs a process group": lambda: ref.DistributedSampler([1], 2, 0, seed=None),
    "would drop all 3 samples": lambda: ref.ElasticSampler(3, 4, 0, tail="drop"),
    "would drop all 2 samples": lambda: list(ref.ShardedStream(range(2), 4, 0, tail="drop")),
    "consumed must be at most 3": lambda: ref.ElasticSampler(5, 2, 0).state_dict(consumed=4),
    "state has no 'format'": lambda: ref.ElasticSampler(5).load_state_dict({}),
    "one ratio for each of the 2 datasets": lambda: Mixed(TWO, [1.0], 2, 0),
    "sample_ratio must be positive numbers": lambda: Mixed(TWO, [1.0, 0.0], 2, 0),
    "add up to 1, not 0.9": lambda: Mixed(TWO, [0.5, 0.4], 2, 0),
    "leaves datasets[0] with no rank": lambda: Mixed(TWO, [0.1, 0.9], 4, 0),
    "datasets[1] has 0 samples": lambda: Mixed([range(8), []], [0.5, 0.5], 2, 0),
    "tail must be one of 'pad', 'drop', but": lambda: Mixed(TWO, [0.5, 0.5], 2, 0, tail="exact"),
}


@pytest.mark.parametrize("message", [*BAD_TYPES, *BAD_VALUES])
def test_a_bad_argument_is_named(message):
    with pytest.raises(TypeError if message in BAD_TYPES else ValueError, match=re.escape(message)):
        (BAD_TYPES | BAD_VALUES)[message]()


def test_every_public_name_is_exported_and_documented():
    assert sorted(name for name in vars(ref) if name[0].isalpha() and name != "broken") == sorted(ref.__all__)
    assert all(getattr(ref, name).__doc__ for name in ref.__all__)


def test_it_imports_without_the_harness_or_test_tools():
    script = "import sys, repro_loader.reference.broken; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pytest", "hypothesis"} & set(modules)
    assert {name.split(".")[1] for name in modules if name.startswith("repro_loader.")} == {"reference"}
