"""Each module that has a `CHECK` plans runs, judges their traces and describes its findings."""
