"""Broken audio, image and video pipelines, each followed by its correct twin."""

import functools
import random
import tarfile
import threading
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from repro_loader.reference import SharedLock


def make_loader(env, dataset, **options):
    sampler = DistributedSampler(dataset, env.world_size, env.rank, seed=env.seed)
    return DataLoader(dataset, batch_size=4, sampler=sampler, num_workers=env.num_workers, **options)


# Speech: effects come from a config, and each keeps a bound method of a private generator in a slot.


class Gain:
    __slots__ = ("decibels", "uniform")

    def __init__(self, seed, decibels):
        self.uniform, self.decibels = random.Random(seed).uniform, decibels

    def __call__(self, wave):
        return wave * 10 ** (self.uniform(-self.decibels, self.decibels) / 20)


EFFECTS = {"gain": Gain}
RECIPE = {"train": [{"type": "gain", "decibels": 6.0}]}


def build_effects(seed):
    return {split: [EFFECTS[s["type"]](seed, s["decibels"]) for s in steps] for split, steps in RECIPE.items()}


class Utterances(Dataset):
    def __init__(self, seed):
        self.seed, self.epoch, self.effects = seed, 0, build_effects(seed)

    def __len__(self):
        return 48

    def set_epoch(self, epoch):
        self.epoch = epoch

    def effects_for(self, index):
        return self.effects["train"]

    def __getitem__(self, index):
        wave = torch.sin(torch.arange(32) * (index + 1) / 50)
        for effect in self.effects_for(index):
            wave = effect(wave)
        return {"utt_id": f"utt{index:04d}", "wave": wave}


class ReseededUtterances(Utterances):
    def effects_for(self, index):
        return build_effects(f"{self.seed}/{self.epoch}/{index}")["train"]


def speech_effects(env):
    return make_loader(env, Utterances(env.seed))


def speech_effects_twin(env):
    return make_loader(env, ReseededUtterances(env.seed))


# Detection: `as_tensor` shares memory with the annotation, so the box conversion is applied again on every read.


class Detections(Dataset):
    def __init__(self, to_tensor):
        self.to_tensor = to_tensor
        self.annotations = {1000 + i: {"bbox": np.array([[i + 1, 2, 10, 20]], np.float32)} for i in range(48)}
        self.image_ids = sorted(self.annotations)

    def __len__(self):
        return len(self.image_ids)

    def __getitem__(self, index):
        image_id = self.image_ids[index]
        boxes = self.to_tensor(self.annotations[image_id]["bbox"])
        boxes[:, 2:] += boxes[:, :2]
        return torch.full((3, 4, 4), float(index)), {"image_id": image_id, "boxes": boxes / 640}


def transpose(samples):
    return tuple(zip(*samples, strict=True))


def box_conversion(env):
    return make_loader(env, Detections(torch.as_tensor), collate_fn=transpose)


def box_conversion_twin(env):
    return make_loader(env, Detections(torch.tensor), collate_fn=transpose)


# Images in a tar file: the archive is opened lazily, but listing it in the constructor already opens it.


class TarImages(Dataset):
    def __init__(self, path):
        self.path = path
        self.members = self.list_members()

    @functools.cached_property
    def archive(self):
        return tarfile.open(self.path)

    def list_members(self):
        return self.archive.getmembers()

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "archive"}

    def __len__(self):
        return len(self.members)

    def __getitem__(self, index):
        pixels = self.archive.extractfile(self.members[index]).read()
        return torch.frombuffer(bytearray(pixels), dtype=torch.uint8)


class TarImagesOpenedPerRead(TarImages):
    def list_members(self):
        with tarfile.open(self.path) as archive:
            return archive.getmembers()

    def __getitem__(self, index):
        with tarfile.open(self.path) as archive:
            pixels = archive.extractfile(self.members[index]).read()
        return torch.frombuffer(bytearray(pixels), dtype=torch.uint8)


def lazy_tar(env):
    return make_loader(env, TarImages(env.shared / "images.tar"))


def lazy_tar_twin(env):
    return make_loader(env, TarImagesOpenedPerRead(env.shared / "images.tar"))


# Video: the host has one decoder, and a decorator guards it with a lock that each process has its own copy of.


def synchronized(method):
    lock = threading.RLock()

    @functools.wraps(method)
    def guarded(*args, **kwargs):
        with lock:
            return method(*args, **kwargs)

    return guarded


class HardwareDecoder:
    def decode(self, clip):
        return torch.arange(8.0) + 8 * clip


class Clips(Dataset):
    decoder = HardwareDecoder()

    def __len__(self):
        return 24

    @synchronized
    def __getitem__(self, index):
        return self.decoder.decode(index)


class HostLockedClips(Clips):
    def __init__(self, folder):
        self.lock = SharedLock("decoder", directory=folder)

    def __getitem__(self, index):
        with self.lock:
            return self.decoder.decode(index)


def synchronized_decoder(env):
    return make_loader(env, Clips())


def synchronized_decoder_twin(env):
    return make_loader(env, HostLockedClips(env.shared))


# Point clouds: torch pins the dictionary's tensors, but does not look inside the object that it also holds.


@dataclass
class SparseVoxels:
    coordinates: torch.Tensor
    batch_index: torch.Tensor


class PinnableVoxels(SparseVoxels):
    def pin_memory(self):
        return PinnableVoxels(self.coordinates.pin_memory(), self.batch_index.pin_memory())


class Scans(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.full((2 + index % 3, 3), index), index % 5


def collate_scans(container, samples):
    clouds, labels = zip(*samples, strict=True)
    owners = torch.cat([torch.full((len(cloud),), position) for position, cloud in enumerate(clouds)])
    return {"voxels": container(torch.cat(clouds), owners), "labels": torch.tensor(labels)}


def sparse_batch(env):
    return make_loader(env, Scans(), collate_fn=functools.partial(collate_scans, SparseVoxels), pin_memory=True)


def sparse_batch_twin(env):
    return make_loader(env, Scans(), collate_fn=functools.partial(collate_scans, PinnableVoxels), pin_memory=True)
