"""The ranks and workers together must deliver the data as the contract says."""
