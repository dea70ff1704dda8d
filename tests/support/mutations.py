"""Seeded damage to documents and to bytes."""

import copy
import json

ODD = [
    *(None, True, -1, 0, 1, 3, 65, 2**31, 2**63, 10**30, 0.5, 1e308, float("nan")),
    *("", "x", "../x", "a\0b", "\ud800", "1", [], [1], [[]], ["x"], [2**31] * 3, {}, {"x": 1}),
]
_GONE = object()


def _places(item, path=()):
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield (*path, key)
            yield from _places(item[key], (*path, key))


def damaged_documents(document, r, count):
    """Copies in which one place is gone, has an odd value, or has that of another place."""
    places = list(_places(document))
    r.shuffle(places)

    def at(root, path):
        return at(root[path[0]], path[1:]) if path else root

    for index in range(count):
        changed = copy.deepcopy(document)
        (*path, key) = places[index % len(places)]
        value = r.choice([*ODD, *[_GONE] * 4, *(at(document, r.choice(places)) for _ in range(4))])
        if value is _GONE:
            del at(changed, path)[key]
        else:
            at(changed, path)[key] = value
        yield changed


def damaged_bytes(data, r, count):
    """Copies that are cut short, or in which some bytes are changed, lost or repeated."""
    for _ in range(count):
        at = r.randrange(len(data))
        length = r.choice([1, 1, 1, 2, 8, 100])
        head = data[:at]
        part = data[at : at + length]
        tail = data[at + length :]
        flipped = bytes([part[0] ^ 1 << r.randrange(8)]) + part[1:]
        middle = r.choice(
            [flipped, flipped, r.randbytes(len(part)), b"", part * 2, b"\xff" * len(part)]
        )
        yield head if r.random() < 0.1 else head + middle + tail


def damaged_json(data, r, count):
    yield from (json.dumps(x).encode() for x in damaged_documents(json.loads(data), r, count))
    yield from damaged_bytes(data, r, count // 4)
    yield b"[" * 100_000
