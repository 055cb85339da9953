"""The decoders, given bytes that are nearly right."""

import random

import pytest
from fuzz_decoders import SEEDS, check

PIECES = [b"[", b"]", b"[]", b",", b"1,", b"[1]", b'"', b"{}", b"null", b"\0", b"\x80", b"\xff", b"9", b"-"]


@pytest.mark.parametrize("seed", SEEDS, ids=range(len(SEEDS)))
def test_mutations_are_refused_or_read_as_other_parsers_read_them(seed):
    assert check(seed)
    rng, accepted = random.Random(0), 0
    for _ in range(4000):
        data = bytearray(seed)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(1, len(data))
            data[start : start + rng.randint(0, 2)] = rng.choice([*PIECES, b"", rng.randbytes(1)])
        accepted += check(bytes(data))
    assert 0 < accepted < 4000
