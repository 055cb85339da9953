"""Any JSON, read in a few times its own size.

A parser makes an object for each list and number, which takes up to 60 times their text. So the lists that
may be tensors are cut out first. The standard parser reads the rest, and `json_tensors` reads those.
"""

import json
import re
from bisect import bisect_left
from typing import Any

from lossd.errors import InvalidArgument, ResourceExhausted
from lossd.messages import MAX_CALLS
from lossd.tensors import MAX_AXES, Buffer

MAX_TEXT_SIZE = 64 << 10
_MAX_DEPTH = 64
_MAX_VALUES = 20 * MAX_CALLS  # outside of tensors

_STRING = rb'"(?:[^"\\]++|\\.)*+"?+'
_next_string = re.compile(rb"(%b)(\s*+:\s*+\[)?" % _STRING, re.DOTALL).search
_up_to_key_or_brace = re.compile(rb'(?:[^"{}]++|%b(?!\s*+:))*+' % _STRING, re.DOTALL).match


class Pairs(tuple[tuple[str, Any], ...]):
    """A JSON object as it was written, since a dict would hide a name that is given twice."""


def parse(body: Buffer) -> Any:
    """Objects are `Pairs`. A value in one that is a list with no object inside is a view of its text."""

    def with_lists(pairs: list[tuple[str, Any]]) -> Pairs:
        return Pairs((name, lists[it[0]] if _is_stand_in(it) else it) for name, it in pairs)

    try:
        if (encoding := json.detect_encoding(bytes(body[:4]))) != "utf-8":
            body = str(body, encoding).encode()
        rest, lists, ends = _cut_lists(memoryview(body))
        return json.loads(rest.decode(), object_pairs_hook=with_lists)
    except RecursionError:
        raise InvalidArgument(
            f"the body is nested too deeply; a tensor has at most {MAX_AXES} axes"
        ) from None
    except json.JSONDecodeError as error:
        if not rest.strip():
            raise InvalidArgument("the body is empty, but must be a JSON object") from None
        position = len(error.doc[: error.pos].encode())
        position += sum(len(lists[i]) - len(f"[{i}]") for i in range(bisect_left(ends, position + 1)))
        raise not_json(f"{error.msg.removesuffix(' at')} at byte {position}") from None
    except ValueError as error:
        raise not_json(error) from None


def not_json(problem: object, field: str | None = None) -> InvalidArgument:
    return InvalidArgument(f"the body is not valid JSON ({problem})", field)


def members(document: Any, what: str) -> dict[str, Any]:
    if not isinstance(document, Pairs):
        raise InvalidArgument(f"{what} must be a JSON object")
    found = {}
    for name, value in document:
        if (name := quotable(name)) in found:
            raise InvalidArgument(f"{name[:80]} is given twice", name[:80])
        found[name] = value
    return found


def plain(value: Any, name: str, depth: int = 0) -> Any:
    """A part of a document as Python's dicts and lists."""
    if depth > _MAX_DEPTH:
        raise InvalidArgument(f"{name} is nested too deeply", name)
    if isinstance(value, Pairs):
        return {key: plain(it, name, depth + 1) for key, it in members(value, name).items()}
    if isinstance(value, list):
        return [plain(it, name, depth + 1) for it in value]
    if isinstance(value, memoryview):
        try:
            items = json.loads(bytes(value))
            json.dumps(items, ensure_ascii=False).encode()  # raises for half a surrogate pair
        except (ValueError, RecursionError) as error:
            raise not_json(f"in {name}: {error}", name) from None
        return items
    return quotable(value) if isinstance(value, str) else value


def quotable(string: str) -> str:
    """JSON can spell half a surrogate pair, which no reply could quote."""
    return string.encode(errors="replace").decode()


def _is_stand_in(value: Any) -> bool:
    return type(value) is list and len(value) == 1 and type(value[0]) is int


def _cut_lists(body: memoryview) -> tuple[bytearray, list[memoryview], list[int]]:
    """The text with [0], [1] and so on for its lists, those lists, and where each stand-in ends."""
    text, rest, lists, ends = bytes(body), bytearray(), list[memoryview](), []
    position = copied = 0
    for _ in range(2 * _MAX_VALUES):
        if not (found := _next_string(text, position)):
            break
        position = found.end()
        if found.end(1) - found.start() > MAX_TEXT_SIZE:
            raise ResourceExhausted(f"a string in the body may take at most {MAX_TEXT_SIZE} bytes")
        if found.lastindex == 2 and (end := _end_of_list(text, position)):
            rest += b"%b[%d]" % (text[copied : position - 1], len(lists))
            lists.append(body[position - 1 : end])
            ends.append(len(rest))
            position = copied = end
    rest += body[copied:]
    if found or sum(map(rest.count, b",[{")) > 2 * _MAX_VALUES:
        raise ResourceExhausted(f"too many values outside of tensors: the limit is {_MAX_VALUES:,}")
    return rest, lists, ends


def _end_of_list(text: bytes, start: int) -> int:
    """0 for a list that has objects in it."""
    stop = len(text)
    for mark in b'"{}':  # `find` is many times quicker than the pattern
        stop = found if (found := text.find(mark, start, stop)) >= 0 else stop
    stop = _up_to_key_or_brace(text, stop).end()  # type: ignore[union-attr]
    end = text.rfind(b"]", start, stop) + 1
    return end if end and text[stop : stop + 1] != b"{" and not text[end:stop].strip(b", \t\r\n") else 0
