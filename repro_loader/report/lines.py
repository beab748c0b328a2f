"""Lines for a terminal, in which users' text stays text."""

from __future__ import annotations

import os
import re
import textwrap

# With the marks that reverse or break a line, and the surrogates that stand for a file name's undecodable bytes.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NARROW = 60  # columns, below which a deep indent would leave too little for the text


def plain(line: str) -> str:
    """Users' text stays text: it must not move the cursor or set colours. Paths become relative."""
    here = re.escape(os.getcwd() + os.sep)
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], re.sub(rf'(?<![^ "]){here}', "", line))


def wrapped(line: str, width: int | None, indent: int = 2) -> list[str]:
    """Break `line` between words, so that a path stays whole. With no `width`, as in a pipe or a log, leave it."""
    if width is None or len(line) <= width:
        return [line]
    hanging = " " * (indent if width >= _NARROW else min(indent, 4))
    return textwrap.wrap(line, width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False)
