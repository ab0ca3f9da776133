"""Lines for a terminal: coloured on request, and wrapped between names, never inside one."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Sequence

from tracediff.core.light_dataclass import light_dataclass
from tracediff.reports.text import printable_lines

_STYLES = {
    "bold": "1",
    "dim": "2",
    "match": "32",
    "cause": "1;31",
    "inherited": "33",
    "missing": "2",
    "unchecked": "35",
    "passed": "1;32",
    "failed": "1;31",
    "incomplete": "1;33",
}
_COLOUR_CODE = re.compile("\x1b\\[[0-9;]*m")
# What is quoted is a name or a command, to be copied whole.
_WORD = re.compile(r"""(?:`[^`]*`|(?<!\w)'[^']*'(?!\w)|"[^"]*"|[^ ])+""")
LABEL_WIDTH = 11


@light_dataclass
class Typesetter:
    """Everything given to it must be printable already, except to `sentence`."""

    width: int = 80
    colour: bool = False

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.colour and text else text

    def wrap(self, start: str, words: Iterable[str], indent: int, gap: str = " ") -> list[str]:
        """Fill lines after `start`. A word that is too long gets a line of its own."""
        lines, used, empty = [start], visible_width(start), True
        for word in filter(None, words):
            size = visible_width(word)
            if not empty and used + len(gap) + size > self.width:
                lines.append(" " * indent)
                used, empty = indent, True
            lines[-1] += word if empty else gap + word
            used += size if empty else len(gap) + size
            empty = False
        return [line.rstrip(" ") for line in lines]

    def field(
        self, label: str, words: Iterable[str], gap: str = " ", style: str = "dim"
    ) -> list[str]:
        """A label, and words that hang beside it."""
        start = self.paint(label, style) + " " * max(LABEL_WIDTH - len(label), 1)
        return self.wrap(start, words, LABEL_WIDTH, gap)

    def sentence(self, label: str, text: str, style: str = "dim") -> list[str]:
        """A field of free text. Lines after the first are a program's output, and stay whole."""
        first, *rest = printable_lines(text).split("\n")
        quoted = [(" " * LABEL_WIDTH + line).rstrip() for line in rest]
        return self.field(label, words_of(first), style=style) + quoted

    def columns(self, rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
        """Aligned rows under a heading row. The last column is left ragged."""
        widths = [max(map(visible_width, column)) for column in zip(*rows, strict=True)]
        gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= self.width else " "
        lines = []
        for row in rows:
            cells = []
            for place, (cell, width) in enumerate(zip(row, widths, strict=True)):
                padding = " " * (width - visible_width(cell))
                cells.append(padding + cell if place in right else cell + padding)
            lines.append(gap.join(cells).rstrip(" "))
        return [self.paint(lines[0], "dim"), *lines[1:]]


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def visible_width(text: str) -> int:
    return len(_COLOUR_CODE.sub("", text) if "\x1b" in text else text)


def join_blocks(blocks: Iterable[Sequence[str]]) -> str:
    """Blocks of lines, with a blank line between them."""
    return "\n\n".join("\n".join(block) for block in blocks if block)
