"""Generated pipelines whose true losses and repeats are known, to hold the verdicts against."""
