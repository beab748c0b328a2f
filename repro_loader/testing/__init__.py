"""Pieces for tests of your own. Unlike `repro_loader`, this package imports torch."""

from repro_loader.testing._datasets import NumberedDataset, NumberedStream
from repro_loader.testing._delay import SeededDelay
from repro_loader.testing._devices import SimulatedDevices
from repro_loader.trace.events import DeviceUse, Fetch

__all__ = ["DeviceUse", "Fetch", "NumberedDataset", "NumberedStream", "SeededDelay", "SimulatedDevices"]
