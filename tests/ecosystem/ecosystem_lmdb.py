"""An LMDB database, whose environment must not cross a fork."""

import lmdb
from torch.utils.data import Dataset


def write(folder):
    with lmdb.open(str(folder)) as database, database.begin(write=True) as transaction:
        for index in range(48):
            transaction.put(b"%04d" % index, bytes(range(index, index + 8)))
    return folder


class Records(Dataset):
    def __init__(self, folder):
        self.folder, self.database = folder, None
        with self.connect() as database:
            self.length = database.stat()["entries"]

    def connect(self):
        return lmdb.open(str(self.folder), readonly=True, lock=False, readahead=False)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.database is None:
            self.database = self.connect()
        with self.database.begin() as transaction:
            return transaction.get(b"%04d" % index)


def opened_on_first_use(env):
    return Records(env.shared)


def opened_in_constructor(env):
    records = Records(env.shared)
    records.database = records.connect()
    return records
