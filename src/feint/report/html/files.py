"""A page as a file, whose last line shows that Feint wrote it and that nobody has edited it."""

import hashlib
from pathlib import Path

from feint.files.drafts import replacing


def write_page(path: Path, text: str, *, overwrite: bool) -> None:
    # A file name may hold bytes that are no text.
    content = text.encode(errors="replace")
    with replacing(path, is_page if overwrite else None) as file:
        file.write(content + _seal(content))


def is_page(path: Path) -> bool:
    content, length = path.read_bytes(), len(_seal(b""))
    return content[-length:] == _seal(content[:-length])


def _seal(content: bytes) -> bytes:
    return f"\n<!-- Written by Feint. SHA-256: {hashlib.sha256(content).hexdigest()} -->\n".encode()
