"""The exceptions that repro-loader raises."""


class ReproLoaderError(Exception):
    """The base of all of them, and of the two in `report.model` that carry a report."""


class UsageError(ReproLoaderError, ValueError):
    """A bad option or target. It says nothing about the pipeline."""


class HarnessError(ReproLoaderError, RuntimeError):
    """The harness could not do its own work, for example because its server was killed."""
