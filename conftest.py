pytest_plugins = ["pytester"]


def pytest_collection_finish():
    """The tests fork thousands of workers from this process, which by now has imported every framework."""
    from repro_loader.launch.processes.forking import settle_memory

    settle_memory()
