"""Read the name that a history gives a random generator."""


def describe_generator(generator: str) -> tuple[str, str]:
    """Return a generator's kind, and the line that made or seeded it."""
    name = generator.rpartition("#")[0] or generator
    for verb in (" made at ", " seeded at "):
        name, _, site = name.partition(verb)
        if site:
            break
    return f"the {name} generator" if name.startswith("global") else f"a {name}", site
