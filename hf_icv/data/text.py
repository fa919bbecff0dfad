"""A file's bytes as text, within the size limits."""

import re
from pathlib import Path

import chardet

MAX_FILE_BYTES = 256 * 2**20
MAX_FIELD_CHARACTERS = 1_000_000
MAX_ROWS = 5_000_000

# Those that files are still saved in. Rarer ones claim Western text with few accents, and UTF-7 and HZ claim ASCII.
_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be gb18030 big5hkscs cp932 euc_jis_2004 "
    "cp949 cp874 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 cp850 cp866 koi8-r koi8-u "
    "mac-roman iso8859-1 iso8859-2 iso8859-5 iso8859-7"
)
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
    data = path.read_bytes()
    # All of the file counts, since its first accent may come late. Control characters leave chardet with no answer.
    name = encoding or chardet.detect(data, max_bytes=MAX_FILE_BYTES, include_encodings=_ENCODINGS.split())["encoding"]
    try:
        text = data.decode(name or "utf-8")
    except LookupError:
        raise ValueError(f"{encoding!r} is not an encoding. Try one such as utf-8, utf-16 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not valid {error.encoding}. Please {_CURE}.") from None
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it may not be text. If it is, {_CURE}.")
    check_size(0, str(path), text.count("\n"))
    # Pasted from Markdown. The fence's first line stays, blank, so that line numbers hold.
    fenced = re.fullmatch(r"```\w*(\n.*\n)```", text.rstrip(), re.DOTALL)
    return fenced[1] if fenced and "\n```" not in fenced[1] else text
