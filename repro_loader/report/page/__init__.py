"""A report as one HTML page that needs no network and no script. Its size does not grow with a run's length."""
