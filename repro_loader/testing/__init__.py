"""Pieces for tests of your own. Unlike `repro_loader`, this package imports torch."""

from repro_loader.history.events import DeviceUse, Fetch
from repro_loader.testing._datasets import NumberedDataset, NumberedStream
from repro_loader.testing._delay import SeededDelay
from repro_loader.testing._devices import SimulatedDevices

__all__ = ["DeviceUse", "Fetch", "NumberedDataset", "NumberedStream", "SeededDelay", "SimulatedDevices"]
