"""A file's bytes as text, within the size limits."""

import codecs
import re
from pathlib import Path

MAX_FILE_BYTES = 256 * 2**20
MAX_FIELD_CHARACTERS = 1_000_000
MAX_ROWS = 5_000_000

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CURE = "Save it as UTF-8, or name its encoding with --encoding (encoding= in Python)."


def check_size(size: int, name: str, rows: int = 0) -> None:
    if size > MAX_FILE_BYTES or rows > MAX_ROWS:
        raise ValueError(
            f"{name} is over the limit of {MAX_FILE_BYTES // 2**20} MiB or {MAX_ROWS:,} rows. "
            "Use a sample of it: a few hundred rows are plenty."
        )


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, without a byte order mark, and with every line ending as a newline."""
    data = path.read_bytes()
    encoding = encoding or _detect(data, path)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Try one such as utf-8, utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}, line {_line(data, error.start)}: this is not valid {encoding}. {_CURE}") from None
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not text in {encoding}. {_CURE}")
    check_size(0, str(path), text.count("\n"))
    # Pasted from Markdown. The fence's first line stays, blank, so that line numbers hold.
    fenced = re.fullmatch(r"```\w*(\n.*\n)```", text.rstrip(), re.DOTALL)
    return fenced[1] if fenced and "\n```" not in fenced[1] else text


def _detect(data: bytes, path: Path) -> str:
    for mark, encoding in _BOMS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[:2000:2].count(0), data[1:2000:2].count(0)
    if max(even, odd) > min(len(data), 2000) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError as error:
        # Western text has its accents one or two at a time. Longer runs are another script, and valid UTF-8
        # beside the bad byte means a mixed file. Windows-1252 would turn either into nonsense with no error.
        if re.search(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}", data) or not data.decode("utf-8", "ignore").isascii():
            raise ValueError(
                f"{path}, line {_line(data, error.start)}: this is not UTF-8, and the file does not look like "
                f"Windows-1252. {_CURE}"
            ) from None
        return "cp1252"
    return "utf-8"


def _line(data: bytes, offset: int) -> int:
    return data.count(b"\n", 0, offset) + 1
