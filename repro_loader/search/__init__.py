"""Choose runs, make them, judge them, and make what the checks still ask for, until there is a report."""
