import shutil

import pytest
from torch.utils.data import DataLoader

from repro_loader.launch.host import sandboxes
from repro_loader.sandbox.real_folders import sharing_folders


@pytest.fixture
def way(request, monkeypatch):
    """Make this the best way that a run's sandbox may use."""
    monkeypatch.setattr(sandboxes, "WAYS", sandboxes.WAYS[sandboxes.WAYS.index(request.param) :])
    return request.param


@pytest.fixture
def real_path(tmp_path):
    """A folder in which the test sees what its runs write."""
    with sharing_folders([tmp_path]):
        yield tmp_path


@pytest.fixture
def project(tmp_path_factory, monkeypatch):
    """An empty working directory, with room for reports and other files beside it.

    It has the same path in each test, so that the launcher keeps its imports. A fixed hash seed spares the second one.
    """
    around = tmp_path_factory.getbasetemp() / "scripts"
    shutil.rmtree(around, ignore_errors=True)
    (folder := around / "project").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    return folder


@pytest.fixture
def with_one_epoch(tmp_path, monkeypatch):
    """Put a stream that fails after `set_epoch(1)` into a folder of some name, and return a target that loads it."""

    def install(folder):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "one_epoch.py").write_text(
            "from torch.utils.data import IterableDataset\n"
            "class Stream(IterableDataset):\n"
            "    epoch = 0\n"
            "    def set_epoch(self, epoch): self.epoch = epoch\n"
            "    def __iter__(self): return iter([range(24)][self.epoch])\n"
        )
        monkeypatch.syspath_prepend(tmp_path / folder)
        return lambda env: DataLoader(__import__("one_epoch").Stream(), 4, num_workers=env.num_workers)

    return install
