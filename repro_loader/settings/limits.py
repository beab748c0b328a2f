"""The most that the harness takes on. Each limit is far above real use, and guards the machine against a slip."""

MAX_RANKS = MAX_WORKERS = 64
MAX_VIRTUAL_RANKS = 2**16
MAX_EPOCHS = 1000
MAX_PROCESSES = 512  # ranks and workers in one run
MAX_DEPTH = 1000  # of the containers in a sample; pickle gives up sooner
MAX_TRACE_BYTES = 256 * 2**20  # the events of one run
MAX_VIRTUAL_TRACE_BYTES = 4 * 2**30  # the same, where they hold the indices of thousands of ranks
MAX_SWEPT = 20_000_000  # ids that one rank lists in one epoch
MAX_ROWS = 4096  # that one batch is cut into
CENSUSES = 4  # of what a process holds, at the end of a run; three rises in a row are no lazy start-up
MAX_TOKENS = 20_000_000  # of a source, or that the ranks of a run record together
LARGEST_REAL_MODEL = 10_000_000  # parameters; beyond them a step on one core takes seconds
MAX_SOURCE_ITEMS = 1_000_000


def batches_across_a_change_of_file(batches_before: int) -> int:
    """Return how far to read. Several readers reach the change sooner, and are compared on their shares of as much."""
    return batches_before + min(max(batches_before, 32), 256)
