"""What a run is: its scenario, the options behind it, and the `env` that the pipeline receives."""
