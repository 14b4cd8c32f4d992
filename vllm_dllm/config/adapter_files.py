"""Tell one version of a LoRA adapter's folder from another, without reading its weights."""

import hashlib
from pathlib import Path


def version_of(path: str) -> str | None:
    """A digest of its files' names, sizes and times. None if the folder has gone. A hub's name
    stands for itself."""
    folder = Path(path).expanduser()
    try:
        stats = {file.name: file.stat() for file in sorted(folder.iterdir())}
    except OSError:
        return None if folder.is_absolute() else path
    facts = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest() if facts else None
