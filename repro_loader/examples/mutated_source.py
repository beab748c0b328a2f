"""The dataset halves a box in the record that it keeps, so the box shrinks again in every epoch. Fresh workers hide
this, since their changes die with them. `PackedList` gives a new copy of the record on each read."""

from collections.abc import Sequence

from torch.utils.data import Dataset

from repro_loader import Env
from repro_loader.reference import PackedList


class Boxes(Dataset[dict[str, float]]):
    def __init__(self, records: Sequence[dict[str, float]]) -> None:
        self.records = records

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, float]:
        record = self.records[index]
        record["width"] /= 2
        return record


def broken(env: Env) -> Boxes:
    return Boxes([{"width": 100.0 + index} for index in range(24)])


def fixed(env: Env) -> Boxes:
    return Boxes(PackedList([{"width": 100.0 + index} for index in range(24)]))
