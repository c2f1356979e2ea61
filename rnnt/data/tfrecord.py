"""TFRecord framing and `tf.train.Example`, as far as shards need them, without TensorFlow."""

import os
import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import google_crc32c

_HEADER_BYTES = 12  # The payload's length and that length's checksum.
_FOOTER_BYTES = 4  # The payload's checksum.


def write_example(file: BinaryIO, features: Mapping[str, bytes | float], name: str, content: BinaryIO) -> int:
    """Writes a record with a `tf.train.Example`, and returns its size.

    Args:
        file: The TFRecord file.
        features: One value for each feature but the last.
        name: Of the last feature.
        content: Its bytes, which are copied in pieces.
    """
    size = content.seek(0, os.SEEK_END)
    entries = [_entry(key, _feature(value)) for key, value in features.items()]
    entries.append(_entry(name, _feature(b"", size), size))
    start = _field(1, b"".join(entries), size)  # Example.features
    length = struct.pack("<Q", len(start) + size)
    crc = google_crc32c.value(start)
    file.write(length + masked(google_crc32c.value(length)) + start)
    content.seek(0)
    while piece := content.read(1 << 20):
        file.write(piece)
        crc = google_crc32c.extend(crc, piece)
    file.write(masked(crc))
    return _HEADER_BYTES + len(start) + size + _FOOTER_BYTES


def unframe(record: bytes) -> bytes:
    """The payload of one whole record. Raises ValueError if any byte of it has changed."""
    payload = record[_HEADER_BYTES:-_FOOTER_BYTES]
    length = struct.pack("<Q", len(payload))
    frame = length + masked(google_crc32c.value(length)) + masked(google_crc32c.value(payload))
    if frame != record[:_HEADER_BYTES] + record[-_FOOTER_BYTES:]:
        raise ValueError("its checksum is wrong")
    return payload


def bytes_feature(example: bytes, name: str) -> bytes:
    """The value of a bytes feature in what `write_example` wrote."""
    (features,) = _fields(memoryview(example))
    for entry in _fields(features):
        key, feature = _fields(entry)
        if key == name.encode():
            (values,) = _fields(feature)
            (value,) = _fields(values)
            return bytes(value)
    raise ValueError(f"it has no feature named {name}")


def masked(crc: int) -> bytes:
    """A CRC-32C in the form that TensorFlow stores."""
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _entry(name: str, feature: bytes, more: int = 0) -> bytes:
    """An entry of the map Features.feature."""
    return _field(1, _field(1, name.encode()) + _field(2, feature, more), more)


def _feature(value: bytes | float, more: int = 0) -> bytes:
    if isinstance(value, bytes):
        return _field(1, _field(1, value, more), more)  # Feature.bytes_list
    return _field(2, _field(1, struct.pack("<f", value)))  # Feature.float_list, packed


def _field(number: int, content: bytes, more: int = 0) -> bytes:
    """A protobuf field's tag, its length in groups of seven bits, and its content, which `more` bytes will follow."""
    head = bytearray([number << 3 | 2])
    length = len(content) + more
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length]) + content


def _fields(message: memoryview) -> Iterator[memoryview]:
    """The content of each field of a message whose fields are all length-delimited."""
    while message:
        length = 0
        start = 1  # After the tag.
        for place, byte in enumerate(message[1:]):
            length |= (byte & 0x7F) << 7 * place
            start += 1
            if byte < 0x80:
                break
        yield message[start : start + length]
        message = message[start + length :]
