"""An alias's `api_keys`. Only their digests are kept, so that nothing can print a key."""

import hashlib
from typing import Any

API_KEYS = "api_keys"
_PREFIX = "sha256:"


class KeyDigest(str):
    def __repr__(self) -> str:
        return "***"  # a short key could be guessed from its digest


def digest_of(key: bytes) -> KeyDigest:
    return KeyDigest(_PREFIX + hashlib.sha256(key).hexdigest())


def digests_of(keys: Any) -> list[KeyDigest]:
    """Of a key, or a list of them. One that is written as its digest stays as it is."""
    listed = [keys] if isinstance(keys, str) else keys
    if not (isinstance(listed, list | tuple) and listed and all(map(_can_be_sent, listed))):
        raise ValueError(f"{API_KEYS} must be a list of keys, each of visible ASCII characters")
    return [KeyDigest(k) if k.startswith(_PREFIX) else digest_of(k.encode()) for k in listed]


def _can_be_sent(key: Any) -> bool:
    return isinstance(key, str) and bool(key) and all("!" <= char <= "~" for char in key)


def hide_keys(value: Any) -> Any:
    """A copy of nested arguments that is fit for a log."""
    if not isinstance(value, dict):
        return value
    return {
        name: "***" if str(name).strip().lower() == API_KEYS else hide_keys(inner)
        for name, inner in value.items()
    }


def shown(value: Any, most: int = 80) -> str:
    """For an error's message."""
    text = repr(value)
    return f"what was given, which has {API_KEYS}" if API_KEYS in text.lower() else text[:most]
