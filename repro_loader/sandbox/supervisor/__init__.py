"""A view of the files with no mount: the kernel holds back each call that names a path, and a supervisor answers it."""
