"""Just enough of protobuf's wire format to find a tensor's bytes in a message, and to put them there.

The generated classes copy those bytes up to four times and make an object for every field. So they get
only the small remainder of a message, and what they make of it is remembered.
"""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from lossd.errors import InvalidArgument, ResourceExhausted
from lossd.tensors import Buffer

Span = tuple[int, int]
M = TypeVar("M", bound=Message)
T = TypeVar("T")

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_MAX_OTHER_FIELDS = 256  # bounds the time that Python spends walking one message


def malformed(problem: object) -> InvalidArgument:
    return InvalidArgument(f"not a valid protobuf message: {problem}")


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


@lru_cache(maxsize=4096)
def prefix(field: int, size: int) -> bytes:
    """What precedes the `size` bytes of a string, bytes or message field."""
    return varint(field << 3 | _DELIMITED) + varint(size)


def _read_varint(data: Buffer, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise malformed("a number is longer than 10 bytes")


def split(data: Buffer, span: Span, field: int, most: int, what: str) -> tuple[list[Span], bytes]:
    """Where the contents of `field` lie, each time that it occurs, and the message without that field."""
    wanted = field << 3 | _DELIMITED
    found: list[Span] = []
    others: list[Buffer] = []
    position, end = span
    try:
        while position < end:
            start, tag = position, data[position]
            tag, position = (tag, position + 1) if tag < 0x80 else _read_varint(data, position)
            if tag & 7 == _DELIMITED:
                size = data[position]
                if size < 0x80:
                    position += 1
                elif (high := data[position + 1]) < 0x80:
                    size, position = size & 0x7F | high << 7, position + 2
                else:
                    size, position = _read_varint(data, position)
                position += size
                if tag == wanted:
                    found.append((position - size, position))
                    if len(found) > most:
                        raise ResourceExhausted(f"too many {what}: the limit is {most:,}")
                    continue
            elif tag & 7 == _VARINT:
                position = _read_varint(data, position)[1]
            elif tag & 7 in (_FIXED64, _FIXED32):
                position += 8 if tag & 7 == _FIXED64 else 4
            else:
                raise malformed(f"unknown wire type {tag & 7}")
            others.append(data[start:position])
            if len(others) > _MAX_OTHER_FIELDS:
                raise malformed("it has too many fields; repeated numbers must be packed")
    except IndexError:
        position = end + 1
    if position != end:
        raise malformed("a field is cut short")
    return found, b"".join(others)


def parse(kind: type[M], data: Buffer) -> M:
    try:
        return kind.FromString(bytes(data))
    except DecodeError as error:
        raise malformed(error) from None


class Layouts(Generic[T]):
    """Remembers what messages mean, apart from the numbers in them.

    `read(data, span)` gives a message's layout and its holes: the spans, in order, on whose bytes the layout
    does not depend (or None, to have it forgotten). A message that differs from a known one only in its
    holes is then recognised with one `struct` call and one look-up.
    """

    _MAX_LAYOUTS = 4096
    _MAX_SKELETON_SIZE = 2048
    _STENCILS_PER_LENGTH = 4

    def __init__(self, read: Callable[[Buffer, Span], tuple[T, list[Span] | None]]) -> None:
        self._read = read
        self._known: dict[int, tuple[tuple[struct.Struct, dict[Any, T]], ...]] = {}
        self._count = 0

    def find(self, data: Buffer, start: int, end: int) -> T:
        for stencil, layouts in self._known.get(end - start, ()):
            layout = layouts.get(stencil.unpack_from(data, start))
            if layout is not None:
                return layout
        layout, holes = self._read(data, (start, end))
        if holes is not None and end - start - sum(b - a for a, b in holes) <= self._MAX_SKELETON_SIZE:
            self._remember(data, start, end, layout, holes)
        return layout

    def _remember(self, data: Buffer, start: int, end: int, layout: T, holes: list[Span]) -> None:
        self._count += 1
        if self._count > self._MAX_LAYOUTS:
            self._known, self._count = {}, 0
        pattern, position = "<", start
        for hole_start, hole_end in [*holes, (end, end)]:
            pattern += f"{hole_start - position}s{hole_end - hole_start}x"
            position = hole_end
        known = self._known.get(end - start, ())
        stencil, layouts = next((k for k in known if k[0].format == pattern), (struct.Struct(pattern), {}))
        if not layouts:
            self._known[end - start] = ((stencil, layouts), *known)[: self._STENCILS_PER_LENGTH]
        layouts[stencil.unpack_from(data, start)] = layout
