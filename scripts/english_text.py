"""Print the prose of Python's own documentation: `tune` for a quarter, `test` for the rest."""

import re
import sys
import zlib
from pydoc_data.topics import topics


def is_prose(paragraph: str) -> bool:
    words = paragraph.split()
    plain = sum(bool(re.fullmatch(r"\(?[A-Za-z-]+\)?[.,;:]?", word)) for word in words)
    return len(words) >= 20 and plain >= 0.9 * len(words) and paragraph.endswith(".")


def paragraphs(split: str) -> list[str]:
    """In the order of their checksums, which shuffles them. One that recurs is taken once."""
    found = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = set(filter(is_prose, (" ".join(part.replace("*", "").split()) for part in found)))
    shuffled = sorted((zlib.crc32(paragraph.encode()), paragraph) for paragraph in prose)
    return [text for checksum, text in shuffled if (checksum % 4 == 0) == (split == "tune")]


if __name__ == "__main__":
    print("\n\n".join(paragraphs(sys.argv[1])))
