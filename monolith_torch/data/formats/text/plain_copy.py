"""A text file as plain UTF-8 on this machine, whatever its place, compression, encoding and line ends."""

import codecs
import glob
import io
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from monolith_torch.data.blocks import RowNumbers
from monolith_torch.data.formats import duck
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.file import MOST_LINE_BYTES, File
from monolith_torch.errors import InputError

PIECE = 1 << 20


class EncodingError(InputError):
    """A file is not in the encoding that it was read in."""


class Lines:
    """Tracks a text's blank lines. DuckDB skips them, so it cannot give the line number of a row."""

    def __init__(self, text: bytes = b"") -> None:
        self.count, self._blank = 0, list[np.ndarray]()
        self.add(text)

    def add(self, piece: bytes) -> None:
        """Add a piece of the text, which must consist of whole lines."""
        if piece.startswith(b"\n") or b"\n\n" in piece:
            ends = np.flatnonzero(np.frombuffer(piece, np.uint8) == ord("\n"))
            self._blank.append(self.count + np.flatnonzero(np.diff(ends, prepend=-1) == 1))
        self.count += piece.count(b"\n")

    def filled_after(self, skipped: int) -> int:
        return max(0, self.count - skipped) - sum(int((each >= skipped).sum()) for each in self._blank)

    def numbers(self, skipped: int, places: RowNumbers) -> RowNumbers:
        """Convert indices among the non-blank lines after the first `skipped` to line numbers from 1."""
        if isinstance(places, range) and not self._blank:
            return range(places.start + skipped + 1, places.stop + skipped + 1)
        self._blank = [blank := np.concatenate([np.empty(0, np.int64), *self._blank])]
        filled_before = (blank := blank[blank >= skipped] - skipped) - np.arange(len(blank))
        return np.searchsorted(filled_before, places, side="right") + places + skipped + 1


class PlainCopy:
    """A temporary UTF-8 copy of a text file. `literal` is its path as an SQL literal."""

    def __init__(self, path: str) -> None:
        self.path, self.literal = path, duck.literal(glob.escape(path))
        self.lines, self.start, self.marks = Lines(), b"", set[str]()
        self.size, self.may_span_lines = 0, False

    @property
    def line_limit(self) -> int:
        """The longest line for DuckDB to allow. It sizes its buffers by this, so a small file gets less."""
        return min(MOST_LINE_BYTES + PIECE, max(PIECE, self.size))

    def first_lines(self, count: int) -> list[str]:
        with open(self.path, encoding="utf-8", newline="\n") as file:
            return file.read(PIECE).split("\n", count)[:count]

    def line_at(self, byte: int) -> int:
        with open(self.path, "rb") as file:
            return 1 + sum(file.read(min(PIECE, byte - at)).count(b"\n") for at in range(0, byte, PIECE))


@contextmanager
def copied(pieces: Iterable[bytes], marks: str = "") -> Iterator[PlainCopy]:
    """Write the pieces to a `PlainCopy`, and note which of `marks` occur. The first mark is the quote."""
    with tempfile.NamedTemporaryFile(prefix="monolith-") as file:
        copy = PlainCopy(file.name)
        for piece in pieces:
            file.write(piece)
            copy.lines.add(piece)
            copy.start = copy.start or piece.lstrip()[:PIECE]
            copy.marks |= {mark for mark in marks if mark.encode() in piece}
            copy.size += len(piece)
            if marks[:1] in copy.marks and not copy.may_span_lines:
                codes = np.frombuffer(piece, np.uint8)
                before = np.searchsorted(
                    np.flatnonzero(codes == ord(marks[0])), np.flatnonzero(codes == ord("\n"))
                )
                copy.may_span_lines = bool((before % 2).any())
        file.flush()
        yield copy


def plain_pieces(file: File, dialect: Dialect, *, keep_returns: bool = False) -> Iterator[bytes]:
    """Yield the file as UTF-8, in pieces of whole lines."""
    if re.search(r"\.(xls[xmb]?|ods)$", file.path, re.IGNORECASE):
        raise InputError(f"{file.name} is a workbook: save its sheet as CSV")
    encoding, lines, is_array = dialect.encoding, 0, None
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        newline = "" if keep_returns else None
        with file.open() as stream, io.TextIOWrapper(stream, codec, "surrogateescape", newline) as reader:
            while start := reader.read(PIECE):
                text = start + (rest := reader.readline(MOST_LINE_BYTES))
                if is_array is None:
                    # One JSON array may be a whole file's records on one line.
                    is_array = file.format == "json" and start.lstrip().startswith("[")
                if len(rest) == MOST_LINE_BYTES and not is_array:
                    raise file.too_long_a_line(lines + start.count("\n") + 1)
                if not keep_returns:
                    # A line of spaces looks blank, and DuckDB would take it for a short row.
                    text = "\n" + text + "\n" * (len(rest) < MOST_LINE_BYTES and not text.endswith("\n"))
                    text = re.sub(r"\n +(?=\n)", "\n", text)[1:]
                yield text.encode()
                lines += text.count("\n")
    except LookupError:
        raise InputError(f"data.encoding={encoding!r} is not a known text encoding") from None
    except UnicodeError as error:
        is_placed = isinstance(error, UnicodeEncodeError)
        line = lines + text.count("\n", 0, error.start) + 1 if is_placed else 0  # type: ignore[attr-defined]
        setting = "" if dialect.is_fixed else ", or set data.encoding, e.g. cp1252 or utf-16"
        where = f" (line {line:,})" if line else ""
        raise EncodingError(f"{file.name} is not {encoding} text{where}: save it as UTF-8{setting}") from None


def whole_text(file: File, dialect: Dialect, most: int) -> bytes | None:
    """Return the file as UTF-8, or None if it has more than `most` bytes."""
    with closing(plain_pieces(file, dialect)) as pieces:  # type: ignore[type-var]
        text = next(pieces, b"")
        return text if len(text) <= most and next(pieces, None) is None else None
