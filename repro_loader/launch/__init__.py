"""Run a target under scenarios in real processes: host -> server -> launcher -> leader -> ranks -> workers."""
