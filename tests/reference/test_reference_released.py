import base64
import json
import pickle
from pathlib import Path

import pytest
from reference_helpers import samples
from reference_released import DRAWS, RECORDS, SAMPLERS, resumed_record, sampler_record, stateful_loader

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text("utf-8"))


@pytest.mark.parametrize("name", SAMPLERS)
def test_orders_and_states_are_the_released_ones(name):
    assert sampler_record(SAMPLERS[name]) == RELEASED["samplers"][name]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_released_state_loads(name):
    stored = RELEASED["samplers"][name]
    assert resumed_record(SAMPLERS[name], stored["state"]).items() <= stored.items()


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_the_released_ones(name):
    assert json.loads(json.dumps(DRAWS[name]())) == RELEASED["draws"][name]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_released_checkpoint_of_a_stateful_loader_loads(workers):
    pytest.importorskip("torchdata")
    loader, stored = stateful_loader(workers), RELEASED["loaders"][workers]
    loader.load_state_dict(stored["state"])
    assert samples(loader) == stored["rest"]


def test_a_packed_list_that_was_pickled_by_the_release_loads():
    assert list(pickle.loads(base64.b64decode(RELEASED["packed list"]))) == RECORDS
