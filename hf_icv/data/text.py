"""A file's bytes as text, within the size limits."""

import math
import re
import warnings
from pathlib import Path

import charset_normalizer

MAX_FILE_BYTES = 256 * 2**20
MAX_FIELD_CHARACTERS = 1_000_000
MAX_ROWS = 5_000_000

_NARROW, _WIDE = ["utf_8", "utf_16", "utf_32", "cp1252"], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_CURE = "save it as UTF-8, or name its encoding with --encoding (encoding= in Python)"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def check_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the name and the working directory.")
    with path.open("rb") as file:
        if _LFS_POINTER in file.read(len(_LFS_POINTER) + 3):  # perhaps after a byte order mark
            raise ValueError(
                f"{path} is a Git LFS pointer, and not the file that it stands for. Run `git lfs install` and "
                "`git lfs pull` in its repository, or download the file itself."
            )


def check_size(size: int, name: str, rows: int = 0) -> None:
    if size > MAX_FILE_BYTES or rows > MAX_ROWS:
        raise ValueError(
            f"{name} is over the limit of {MAX_FILE_BYTES // 2**20} MiB or {MAX_ROWS:,} rows. "
            "Use a sample of it: a few hundred rows are plenty."
        )


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, without a byte order mark, and with every line ending as a newline."""
    text = _decode(path, encoding) if encoding else _detect(path)
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it may not be text. If it is, {_CURE}.")
    check_size(0, str(path), text.count("\n"))
    # Pasted from Markdown. The fence's first line stays, blank, so that line numbers hold.
    fenced = re.fullmatch(r"```\w*(\n.*\n)```", text.rstrip(), re.DOTALL)
    return fenced[1] if fenced and "\n```" not in fenced[1] else text


def _decode(path: Path, encoding: str) -> str:
    try:
        return path.read_bytes().decode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Try one such as utf-8, utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not valid {encoding}. Please {_CURE}.") from None


def _detect(path: Path) -> str:
    """However odd the text looks, Unicode comes before Windows-1252, which makes something of nearly any bytes."""
    data = path.read_bytes()
    encodings = _WIDE if data.count(0) > len(data) / 8 else _NARROW  # those that need no byte order mark differ
    readings = charset_normalizer.from_bytes(
        data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False
    )
    reading = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if reading is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Please {_CURE}.")
    if reading.encoding == "cp1252" and (odd := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", str(reading))):
        warnings.warn(
            f"{path} is not UTF-8, so it is read as Windows-1252, in which it says {odd[0]!r}. If that is "
            f"wrong, {_CURE}.",
            stacklevel=2,
        )
    return str(reading)
