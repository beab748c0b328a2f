"""Watch locks and sections, and inject delays."""
