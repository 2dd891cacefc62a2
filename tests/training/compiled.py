"""Reads the collectives out of a compiled program."""

import re
from typing import NamedTuple

_COLLECTIVE = re.compile(r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


class Collective(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    in_loop: bool


def collectives(text):
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    looped, waiting = set(), re.findall(r"body=(%[\w.-]+)", text)
    while waiting:
        if (name := waiting.pop()) not in looped:
            looped.add(name)
            waiting += [other for other in re.findall(r"%[\w.-]+", bodies[name]) if other in bodies]
    return [
        Collective(kind, tuple(map(int, re.findall(r"\d+", dimensions))), name in looped)
        for name, body in bodies.items()
        for result, kind in _COLLECTIVE.findall(body)
        for dimensions in re.findall(r"\w\[([\d,]*)\]", result)
    ]
