"""Other people's text in GitHub's Markdown, where it has to stay text."""

from __future__ import annotations

import re

from gpurun.core.text import printable

#: An underscore inside a word starts no emphasis, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?=\s)")
#: Where a zero-width space keeps GitHub from making a mention, a reference, an emoji or a link.
_LIVE = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//|[a-z0-9_+-]+:)|(?<=www)(?=\.)")


def escape(text: str) -> str:
    """One line that reads as the text does, in a paragraph, a heading or a table's cell."""
    line = " ".join(printable(text).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _LIVE.sub("&#8203;", _MARKUP.sub(r"\\\g<0>", line))


def fenced(text: str) -> str:
    """A code block, whose fence is longer than any in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"
