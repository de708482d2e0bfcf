"""Reads the text of a file that a person has saved."""

import math

import charset_normalizer

# What editors and spreadsheets write. Latin-1 accepts any bytes, so there is always a result.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


def decode(data: bytes) -> str:
    """Returns the text, without its byte-order mark."""
    # Our files are short and hold little prose, so the library's letter statistics would turn a
    # name such as "lr×2" into nonsense. With a sample of one letter, the first valid encoding wins.
    matches = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    return str(matches.best())
