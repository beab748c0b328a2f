"""Resume in mid-epoch, on the same ranks or on others, and mix two datasets by ratio."""

import itertools

from torch.utils.data import DataLoader

from repro_loader.reference import DistributedSampler, ElasticSampler, MixedBatchDistributedSampler, sync_random_seed

DATA = range(60)


def train(sampler, steps=None):
    loader = DataLoader(DATA, batch_size=4, sampler=sampler, num_workers=1)
    return [index for batch in itertools.islice(loader, steps) for index in batch.tolist()]


def resume_on_the_same_ranks(seed):
    before, after = (DistributedSampler(DATA, num_replicas=2, rank=0, seed=seed) for _ in range(2))
    seen = train(before, steps=3)
    # The sampler has run ahead of training by the prefetched batches, so tell it what was consumed.
    after.load_state_dict(before.state_dict(consumed=len(seen)))
    print(f"the resumed epoch equals the unbroken one: {seen + train(after) == list(before)}")


def resume_on_more_ranks(seed):
    two_ranks = [ElasticSampler(DATA, 2, rank, seed=seed, tail="exact") for rank in range(2)]
    seen = [index for sampler in two_ranks for index in train(sampler, steps=2)]
    state = two_ranks[0].state_dict(consumed=2 * 4)
    for rank in range(3):
        sampler = ElasticSampler(DATA, 3, rank, tail="exact")
        sampler.load_state_dict(state)
        seen += train(sampler)
    print(f"from two ranks to three, every sample came once: {sorted(seen) == list(DATA)}")


def mix_two_datasets(seed):
    sampler = MixedBatchDistributedSampler([range(20), range(90)], [0.25, 0.75], num_replicas=8, rank=0, seed=seed)
    print(f"ranks per dataset: {sampler.group_sizes}; samples per rank: {len(sampler)}")


def main():
    # In a process group, this is rank 0's seed on every rank.
    seed = sync_random_seed()
    resume_on_the_same_ranks(seed)
    resume_on_more_ranks(seed)
    mix_two_datasets(seed)


if __name__ == "__main__":
    main()
