"""An HDF5 file, which each reading process should open for itself."""

import h5py
import numpy as np
from torch.utils.data import Dataset


def write(folder):
    with h5py.File(folder / "features.h5", "w") as file:
        file.create_dataset("x", data=np.arange(48 * 8).reshape(48, 8), chunks=(4, 8), compression="gzip")
    return folder


class Features(Dataset):
    def __init__(self, path):
        self.path, self.file = path, None
        with h5py.File(path) as file:
            self.length = len(file["x"])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path)
        return self.file["x"][index]


def opened_on_first_use(env):
    return Features(env.shared / "features.h5")


def opened_in_constructor(env):
    features = opened_on_first_use(env)
    features.file = h5py.File(features.path)
    return features
