"""An ordinary test, whose loader `pytest --repro-loader` finds. Without the marker it fails the run."""

import pytest
from torch.utils.data import DataLoader

from repro_loader.testing import NumberedStream


@pytest.mark.repro_loader(allow={"shard-overlap": "this stream is only ever read with no workers"})
def test_batches():
    loader = DataLoader(NumberedStream(12, sharded=False), batch_size=4)
    assert len(list(loader)) == 3
