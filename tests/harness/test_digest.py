import collections
import copy
import dataclasses
import datetime
import functools
import io
import pickle
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from repro_loader import UsageError
from repro_loader.history.values.digest import describe
from repro_loader.history.values.fields import Scope

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Plain:
    def __init__(self, value):
        self.value, self.owner = value, self


class Record(dict):
    pass


class Items(list):
    pass


class Tagged(torch.Tensor):
    pass


def tagged(value, tag, name="tag"):
    setattr(value, name, tag)
    return value


DTYPES = [torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.float8_e4m3fn]
MAKERS = {
    **{str(dtype): lambda n, dtype=dtype: torch.tensor([1, n]).to(dtype) for dtype in DTYPES},
    "bool": lambda n: torch.tensor([True, n == 2]),
    "zero-dimensional": torch.tensor,
    "with a gradient": lambda n: torch.tensor([float(n)], requires_grad=True) * 2,
    "conjugate": lambda n: torch.tensor([n * 1j]).conj(),
    "expanded": lambda n: torch.tensor([n]).expand(3),
    "coo": lambda n: (torch.eye(3) * n).to_sparse(),
    "csr": lambda n: (torch.eye(3) * n).to_sparse_csr(),
    "nested": lambda n: torch.nested.nested_tensor([torch.ones(1), torch.ones(n)]),
    "jagged": lambda n: torch.nested.nested_tensor([torch.ones(1), torch.ones(n)], layout=torch.jagged),
    "quantized": lambda n: torch.quantize_per_tensor(torch.tensor([float(n)]), 0.1, 0, torch.qint8),
    "meta": lambda n: torch.empty(n, device="meta"),
    "empty": lambda n: torch.empty(0, n),
    "nan": lambda n: [float("nan"), np.array([np.nan, n])],
    "objects": lambda n: np.array([[1], [n, 2], "é"], dtype=object),
    "records": lambda n: np.array([(1, n)], dtype=np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    "masked": lambda n: np.ma.array([1, 2], mask=[False, n == 2]),
    "dates": lambda n: (np.array([n], dtype="datetime64[D]"), datetime.date(2020, 1, n)),
    "long double": lambda n: np.array([n], dtype=np.longdouble),
    "numpy scalar": np.float32,
    "image": lambda n: Image.new("RGB", (3, 2), (n, 0, 0)),
    "huge integer": lambda n: n**20_000,
    "lone surrogate": lambda n: "\udc80" * 20 * n,
    "set": lambda n: {"a", ("b", n)},
    "long list": lambda n: [0] * 50 + [n],
    "many fields": lambda n: [{"a": n, "b": [1]}] * 200,
    "named tuple": lambda n: Pair(1, n),
    "dataclass": Slotted,
    "cyclic object": Plain,
    "path": lambda n: Path(f"a/{n}"),
    "fraction": lambda n: Fraction(1, n),
    "the bytes of a named buffer": lambda n: tagged(io.BytesIO(bytes([n])), "clip.wav", "name"),
    "the name of a buffer": lambda n: tagged(io.BytesIO(b"a"), n, "name"),
    "a frame's index": lambda n: pandas.DataFrame({"a": [1]}, index=[n]),
    "a frame's columns": lambda n: pandas.DataFrame([[1, 1]], columns=["a", "b"] if n == 2 else ["b", "a"]),
    "a repeated label": lambda n: pandas.Series([n, 1], index=["a", "a"]),
    "a dict's attribute": lambda n: tagged(Record(x=1), n),
    "a list's attribute": lambda n: tagged(Items(range(20)), n),
    "a tensor's attribute": lambda n: tagged(torch.ones(2).as_subclass(Tagged), n, "_private"),
    "masked tensor": lambda n: torch.masked.masked_tensor(torch.tensor([n, 5.0]), torch.tensor([True, False])),
    "a tensor's mask": lambda n: torch.masked.masked_tensor(torch.zeros(2), torch.tensor([True, n == 2])),
    "dtype": lambda n: torch.float32 if n == 2 else torch.int32,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_equal_values_agree_and_others_differ(make):
    one, same, other = (describe(make(n), show=True) for n in (2, 2, 3))
    assert one.digest == same.digest != other.digest
    assert one.shown == same.shown


def test_strides_do_not_count_but_shape_and_dtype_do():
    grid = torch.arange(6).reshape(2, 3)
    assert describe(grid.t()).digest == describe(grid.t().contiguous()).digest
    assert len({describe(each).digest for each in (grid, grid.reshape(3, 2), grid.view(torch.float64))}) == 3


def test_what_cannot_be_read_is_named():
    with open(__file__, "rb") as file:
        described = describe({"audio": file, "lines": (line for line in "ab"), "id": 1})
    assert described.opaque == {"audio": "BufferedReader", "lines": "generator"}


def test_no_address_gets_in():
    traced = [tagged(torch.ones(1).as_subclass(Tagged), [{"id": id(each)}], "_steps") for each in (Record, Items)]
    assert describe(traced[0]).digest == describe(traced[1]).digest
    assert describe([object(), lambda: 0]).digest == describe([object(), lambda: 0]).digest


def test_a_tensor_can_still_be_resized():
    tensor = torch.zeros(2)
    describe(tensor, show=True)
    assert tensor.resize_(1000).numel() == 1000


def test_fields_have_paths_and_can_be_ignored_at_any_depth():
    batch = {"x": 1, "meta": [{"time": 2, "id": 3}]}
    assert list(describe(batch).fields) == ["x", "meta.0.time", "meta.0.id"]
    assert list(describe(batch, Scope(["time", "x"])).fields) == ["meta.0.id"]
    assert list(describe((1, (2, 3)), Scope(["0"])).fields) == ["1.0", "1.1"]


def nested(depth):
    return functools.reduce(lambda inner, _: {"next": inner}, range(depth), 0)


def test_nesting_beyond_the_limit_is_refused_unless_it_is_ignored():
    assert len(describe(nested(1000)).fields) == 1
    with pytest.raises(UsageError, match=r"the field tree\.next\.next\.\.\. is nested more than 1000 deep; .* ignore="):
        describe({"tree": nested(1000)})
    assert list(describe({"tree": nested(5000), "id": 1}, Scope(["tree"])).fields) == ["id"]


def complete_graph(label):
    nodes = [{"label": number} for number in [*range(39), label]]
    for node in nodes:
        node["neighbours"] = list(nodes)
    return nodes[0]


def diamonds(label):
    return functools.reduce(lambda inner, _: [inner, inner], range(200), [label])


@pytest.mark.parametrize("make", [complete_graph, diamonds])
def test_a_sample_with_countless_paths_has_a_digest(make):
    assert describe(make(50)).digest == describe(make(50)).digest != describe(make(51)).digest


def test_sharing_a_container_makes_no_difference():
    assert describe([{"a": [1]}] * 50).digest == describe([{"a": [1]} for _ in range(50)]).digest


values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("abc"), inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None)
@given(values)
def test_a_copy_or_a_pickle_has_the_same_digest(value):
    copies = (value, copy.deepcopy(value), pickle.loads(pickle.dumps(value)))
    assert len({describe(each).digest for each in copies}) == 1


@pytest.mark.parametrize(
    "sample",
    [
        (torch.ones(2), 3, "a", None),
        {"image": np.ones((2, 2)), "id": 2**30},
        {"_transform.id": 2**30},
        {1: "a", "1": "b"},
        tuple(range(9)),
        (),
        {},
    ],
)
def test_a_flat_sample_has_the_digest_that_it_has_as_a_part(sample):
    ignoring = Scope(ignore=("absent",))  # It takes the long way through the sample.
    assert describe(sample) == describe(sample, ignoring)
