import shutil
import tempfile
import unittest
from pathlib import Path

from torch.utils.data import DataLoader, IterableDataset


class Rows(IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        with open("reads.log", "a") as log:
            log.write(".")
        return map(int, (self.folder / "rows").read_text())


def prepare():
    (folder := Path(tempfile.mkdtemp())).joinpath("rows").write_text("12345678")
    return folder


class TestPlain(unittest.TestCase):
    def setUp(self):
        self.folder = prepare()

    def tearDown(self):
        shutil.rmtree(self.folder)

    def test_plain(self):
        assert len(list(DataLoader(Rows(self.folder), 2))) == 4


class TestAsync(unittest.IsolatedAsyncioTestCase):
    async def asyncTearDown(self):
        shutil.rmtree(self.folder)

    async def test_async(self):
        self.folder = prepare()
        assert len(list(DataLoader(Rows(self.folder), 4))) == 2


def test_only_the_tests_own_folder_stays_real(repro, tmp_path):
    repro.run(lambda: [(tmp_path / "own").touch(), Path("other").touch()], ranks=1)
    assert ((tmp_path / "own").exists(), Path("other").exists()) == (True, False)


def test_in_place(repro, tmp_path):
    (tmp_path / "rows").write_text("12")
    repro.run(lambda: list(Rows(tmp_path)), ranks=1, in_place=True)
