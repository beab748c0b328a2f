import shutil

import pytest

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
