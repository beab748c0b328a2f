import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_helpers import samples
from torch.utils.data import DataLoader

from repro_loader.reference import PackedList

values = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(records=st.lists(values, max_size=8), part=st.slices(8))
def test_it_reads_like_the_list(records, part):
    packed = PackedList(iter(records))
    assert len(packed) == len(records)
    assert list(packed) == list(pickle.loads(pickle.dumps(packed))) == records
    assert [packed[index] for index in range(-len(records), 0)] == records
    assert packed[part] == records[part]
    for index in (len(records), -len(records) - 1):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            packed[index]


def test_editing_a_record_leaves_the_stored_one_alone():
    packed = PackedList([{"boxes": [1]}])
    packed[0]["boxes"].append(2)
    assert packed[0] == {"boxes": [1]}


def test_multiprocessing_sends_a_handle_and_not_the_data():
    packed = PackedList([bytes(10_000)] * 100)
    message = ForkingPickler.dumps(packed)
    assert list(pickle.loads(message)) == list(packed)
    assert len(message) < 2000


def test_it_is_a_dataset():
    records = [{"id": number} for number in range(10)]
    assert samples(DataLoader(PackedList(records), 3, num_workers=2, collate_fn=list)) == records
