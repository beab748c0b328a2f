"""A script's model: how it is spread over the ranks, and how a large one does without its weights."""
