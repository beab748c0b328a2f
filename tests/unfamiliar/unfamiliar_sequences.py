"""Broken text and click-log pipelines, each followed by its correct twin."""

import zlib

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Sentences(Dataset):
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.full((self.lengths[index],), index + 1)


def pad(sentences):
    return pad_sequence(sentences, batch_first=True)


# Length buckets: the trainer looks for `set_epoch` on the sampler, but the shuffle is in the batch sampler.


class BucketBatches:
    def __init__(self, lengths, env):
        by_length = np.argsort(lengths, kind="stable")
        self.buckets = by_length.reshape(-1, 4).tolist()
        self.rank, self.world_size, self.seed, self.epoch = env.rank, env.world_size, env.seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.buckets) // self.world_size

    def __iter__(self):
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.buckets))
        return (self.buckets[i] for i in order[self.rank :: self.world_size])


def train_on_buckets(env, attribute):
    data = Sentences([3 + i * 7 % 11 for i in range(72)])
    batches = BucketBatches(data.lengths, env)
    loader = DataLoader(data, batch_sampler=batches, collate_fn=pad, num_workers=env.num_workers)
    for epoch in env.epochs():
        if hasattr(getattr(loader, attribute), "set_epoch"):
            getattr(loader, attribute).set_epoch(epoch)
        yield from loader


def length_buckets(env):
    yield from train_on_buckets(env, "sampler")


def length_buckets_twin(env):
    yield from train_on_buckets(env, "batch_sampler")


# Translation: each rank fills a token budget from its own share, so the rank with longer sentences has more batches.


def fill_budget(indices, lengths, max_tokens=24):
    batches = [[]]
    for index in indices:
        if sum(lengths[i] for i in batches[-1]) + lengths[index] > max_tokens:
            batches.append([])
        batches[-1].append(index)
    return batches


PAIR_LENGTHS = [4, 8] * 24


def token_budget(env):
    batches = fill_budget(range(env.rank, len(PAIR_LENGTHS), env.world_size), PAIR_LENGTHS)
    return DataLoader(Sentences(PAIR_LENGTHS), batch_sampler=batches, collate_fn=pad, num_workers=env.num_workers)


def token_budget_twin(env):
    batches = fill_budget(range(len(PAIR_LENGTHS)), PAIR_LENGTHS)[env.rank :: env.world_size]
    return DataLoader(Sentences(PAIR_LENGTHS), batch_sampler=batches, collate_fn=pad, num_workers=env.num_workers)


# Pretraining with no DataLoader: ranks start apart, but each moves on by its own batch, not by the global one.


class TokenWindows:
    def __init__(self, env, ranks_per_step):
        self.tokens = torch.arange(48 * 8 + 1)
        self.rows, self.context, self.ranks_per_step = 4, 8, ranks_per_step
        self.rank, self.world_size = env.rank, env.world_size

    def __iter__(self):
        span = self.rows * self.context
        position = span * self.rank
        for _ in range(len(self.tokens) // (span * self.world_size)):
            window = self.tokens[position : position + span + 1]
            yield {"x": window[:-1].view(self.rows, -1), "y": window[1:].view(self.rows, -1)}
            position += span * self.ranks_per_step


def token_windows(env):
    return TokenWindows(env, ranks_per_step=1)


def token_windows_twin(env):
    return TokenWindows(env, ranks_per_step=env.world_size)


# Packing: the checkpoint has the next document, but not the tokens left over from the last one.


class Packer:
    saved = ("cursor",)

    def __init__(self, env):
        documents = [list(range(100 * i, 100 * i + 7)) for i in range(48)]
        self.documents = documents[env.rank :: env.world_size]
        self.cursor, self.leftover = 0, []

    def __iter__(self):
        while len(self.leftover) >= 16 or self.cursor < len(self.documents):
            if len(self.leftover) < 16:
                self.leftover = self.leftover + self.documents[self.cursor]
                self.cursor += 1
            else:
                block, self.leftover = self.leftover[:16], self.leftover[16:]
                yield torch.tensor(block)
        self.cursor, self.leftover = 0, []

    def state_dict(self):
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state):
        vars(self).update(state)


class PackerWithLeftover(Packer):
    saved = ("cursor", "leftover")


def packed_documents(env):
    return Packer(env)


def packed_documents_twin(env):
    return PackerWithLeftover(env)


# Click logs: the hashing trick with Python's `hash`, which is salted afresh in every interpreter.


class Clicks(Dataset):
    def __init__(self, hasher):
        self.hasher = hasher
        self.rows = [{"user": f"u{i}", "site": f"s{i % 7}", "clicked": i % 2} for i in range(48)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        buckets = [self.hasher(f"{column}={row[column]}".encode()) % 2**20 for column in ("user", "site")]
        return torch.tensor(buckets), row["clicked"]


def click_loader(env, hasher):
    data = Clicks(hasher)
    sampler = DistributedSampler(data, env.world_size, env.rank, seed=env.seed)
    return DataLoader(data, batch_size=8, sampler=sampler, num_workers=env.num_workers)


def hashed_features(env):
    return click_loader(env, hash)


def hashed_features_twin(env):
    return click_loader(env, zlib.crc32)
