"""Shares a terminal among the ranks: finished lines scroll up, and bars and prompts stay below them."""

import re
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from oarlock.launch.loop import Loop

# A bar is drawn in several writes, and `print` writes a line's text and its end separately.
_SHOW_AFTER = 0.05
_CONTROL = re.compile(rb"(\n|\r+|\x1b\[2K|\x1b\[[0-9]{0,3}[ABF])")
_CUT_OFF = re.compile(rb"\x1b(\[[0-9]{0,3})?\Z")
_MOST_ROWS, _LONGEST_ROW = 100, 1 << 20


@dataclass
class _Canvas:
    """The rows that a source of output may still draw on. Each is a list of drawings, one over another."""

    prefix: bytes
    rows: list[list[bytes]] = field(default_factory=lambda: [[b""]])
    cursor: int = 0
    cut_off: bytes = b""

    def text(self, row: list[bytes]) -> bytes:
        return b"\r".join(self.prefix + drawing for drawing in row if drawing)


class Terminal:
    def __init__(self, loop: Loop, write: Callable[[bytes], None]) -> None:
        self._loop, self._write = loop, write
        self._canvases: dict[Hashable, _Canvas] = {}
        self._shown = b""
        """The unfinished rows that are on the screen."""
        self._above: tuple[_Canvas | None, list[list[bytes]]] = None, []
        """The finished rows right above them, and whose they are."""
        self._is_due = False

    def feed(self, source: Hashable, prefix: bytes, data: bytes) -> None:
        """No data means the source's end."""
        canvas = self._canvases.setdefault(source, _Canvas(prefix))
        is_drawing = len(canvas.rows) > 1 or len(canvas.rows[0]) > 1 or b"\r" in data or b"\x1b[A" in data
        text = canvas.cut_off + data
        canvas.cut_off = match[0] if data and (match := _CUT_OFF.search(text[-5:])) else b""
        for piece in filter(None, _CONTROL.split(text.removesuffix(canvas.cut_off))):
            self._draw(canvas, piece)
        if not data:
            while canvas.rows and not any(canvas.rows[-1]):
                canvas.rows.pop()
            canvas.cursor = len(canvas.rows)
            canvas.rows.append([b""])
        if not data or (data.endswith(b"\n") and not is_drawing) or canvas.cursor > _MOST_ROWS:
            self.print(b"")
        elif not self._is_due:
            self._is_due = True
            self._loop.after(_SHOW_AFTER, lambda: self.print(b""))

    def print(self, lines: bytes) -> None:
        """Brings the screen up to date, with these whole lines after the ranks' finished ones."""
        self._is_due = False
        finished: list[bytes] = []
        unfinished: list[bytes] = []
        # Prompts come last, where the user types.
        for canvas in sorted(self._canvases.values(), key=lambda canvas: len(canvas.rows[-1]) == 1):
            if rows := canvas.rows[: canvas.cursor]:
                finished += [(canvas.text(row) or canvas.prefix) + b"\n" for row in rows]
                earlier = self._above[1] if self._above[0] is canvas else []
                self._above = canvas, (earlier + rows)[-_MOST_ROWS:]
                canvas.rows, canvas.cursor = canvas.rows[canvas.cursor :], 0
            unfinished += filter(None, map(canvas.text, canvas.rows))
        if lines:
            self._above = None, []
        shown, self._shown = (
            self._shown,
            b"\n".join(unfinished[1 - max(2, shutil.get_terminal_size().lines) :]),
        )
        wanted = b"".join(finished) + lines + self._shown
        if wanted.startswith(shown):
            self._write(wanted[len(shown) :])  # Keeps what the user has typed after a prompt.
        else:
            self._write(b"\x1b[A" * shown.count(b"\n") + b"\r\x1b[J" + wanted)

    def _draw(self, canvas: _Canvas, piece: bytes) -> None:
        row = canvas.rows[canvas.cursor]
        if not _CONTROL.fullmatch(piece):
            row[-1] += piece
            if len(row[-1]) > _LONGEST_ROW:
                self._draw(canvas, b"\n")
        elif piece == b"\x1b[2K":
            row[:] = [b""]
        elif piece.startswith(b"\r"):
            row[:] = [row[-1], b""] if row[-1] else row[-2:] if len(row) > 1 else [b"", b""]
        else:
            distance = min(int(piece[2:-1] or 1), _MOST_ROWS)
            canvas.cursor += -distance if piece.endswith((b"A", b"F")) else distance
            canvas.rows += [[b""] for _ in range(canvas.cursor + 1 - len(canvas.rows))]
            # Moving up takes back the source's own rows, and never reaches another's.
            owner, above = self._above
            while canvas.cursor < 0:
                canvas.cursor += 1
                if owner is canvas and above:
                    canvas.rows.insert(0, above.pop())
                    self._shown = canvas.text(canvas.rows[0]) + b"\n" + self._shown
                else:
                    canvas.rows.insert(0, [b""])
