"""The processes of a run: server -> launcher -> leader -> ranks."""
