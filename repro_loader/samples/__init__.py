"""The one model of what was delivered: a table of samples, what names them, and how two tables differ."""
