"""Bytes for the property tests of parsers: anything at all, or a good file after some accidents."""

import re

from hypothesis import strategies as st

_TRAPS = [
    *"\t\n\r ,;|:#\"'\\/[]{}<>=-.0\0\x1a\ufeff\u2028\u2581²٣，你",
    *["", "-1", "nan", "inf", "1e999", "1e38", "-1e300", "1,250", "0:00", "9" * 5000, "a" * 5000, "../", "null"],
]
_PIECES = st.sampled_from([trap.encode() for trap in _TRAPS]) | st.binary(max_size=4)


@st.composite
def _edited(draw, sample):
    parts = re.findall(rb"[\w.]+|[^\w.]", sample.encode())
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(parts)))
        parts[start : start + draw(st.sampled_from([0, 1, 1, 1, 3, 1000]))] = [draw(_PIECES | st.sampled_from(parts))]
    return b"".join(parts)


def damaged(*samples):
    edited = st.sampled_from(samples).flatmap(_edited)
    return st.integers(0, 9).flatmap(lambda roll: st.binary(max_size=200) if roll == 9 else edited)
