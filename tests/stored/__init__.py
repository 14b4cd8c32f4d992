"""A sample of each stored format, in a folder for each version. Never rewrite one.

Each was written by the first release to have that version, on the bundled models.
"""

import json
from pathlib import Path

STORED = Path(__file__).parent


def assert_keeps_fields(written, sample):
    """What is written today has every field of the sample, with a value of the same type."""
    _assert_same_shape(written, json.loads((STORED / sample).read_bytes()), sample)


def _assert_same_shape(new, old, where):
    assert old is None or type(new) is type(old), where
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for key in old:
            _assert_same_shape(new[key], old[key], f"{where}: {key}")
    elif isinstance(old, list) and old:
        _assert_same_shape(new[0], old[0], where)
