import contextlib
import random
from fractions import Fraction

import pytest

from jaxllama.common.errors import UserError
from jaxllama.data.sources import Source, parse_groups, parse_sources, parse_split


def test_weights_ranges_urls_and_quotes():
    text = """0.7 web/*.parquet, 3e-1 0:0.95 "a, b; c.txt", 0 off, 1 gs://b/o'neil 2.txt, 1 tfds:c4/en@train[:1%]"""
    assert parse_sources("key", text) == [
        Source("web/*.parquet", Fraction("0.7")),
        Source("a, b; c.txt", Fraction("0.3"), Fraction(0), Fraction("0.95")),
        Source("gs://b/o'neil 2.txt", Fraction(1)),
        Source("tfds:c4/en@train[:1%]", Fraction(1)),
    ]


def test_the_training_group_may_have_a_name_as_in_megatron():
    assert [entry.path for entry in parse_sources("key", "TRAIN: 1 0:0.95 a, 0.3 0:0.9 b")] == ["a", "b"]


def test_groups_are_named_by_a_colon_and_a_space():
    groups = parse_groups("valid", "web: heldout.jsonl; my code: 1 0.95:1 code/*; s3://b/k")
    assert {name: entries[0].path for name, entries in groups.items()} == {
        "web": "heldout.jsonl",
        "my code": "code/*",
        "valid": "s3://b/k",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 a, b", "only some entries"),
        ("0 a", "only weights of zero"),
        ("-1 a", "negative"),
        ("1 0.5:0.5 a", "START < END"),
        ("1 0:2 a", "END <= 1"),
        ("1 0:1", "has no path"),
        ("'a", "bad quotes"),
        (",", "names no source"),
        ("a; b", "two groups called 'valid'"),
    ],
)
def test_a_wrong_entry_is_explained(text, message):
    with pytest.raises(UserError, match=message):
        parse_groups("valid", text)


def test_any_text_parses_or_is_explained():
    rng = random.Random(0)
    pieces = [*" ,;:'\"/*-.e\n\0", "0", "1", "0.5", "1e999", "٣", "a", ": ", "tfds:", "nan"]
    for _ in range(5000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 10)))
        with contextlib.suppress(UserError):
            for entries in parse_groups("valid", text).values():
                assert entries and all(e.path and 0 <= e.start < e.end <= 1 and e.weight != 0 for e in entries), text
        with contextlib.suppress(UserError):
            assert sum(parse_split(text)) == 1


def test_any_quoted_path_comes_back_whole():
    rng = random.Random(1)
    for _ in range(1000):
        names = ["".join(rng.choices(" ,;:'1.é*", k=rng.randint(1, 8))) for _ in range(3)]
        groups = parse_groups("valid", f'one: 2 "{names[0]}", 1 0:0.5 "{names[1]}"; "{names[2]}"')
        assert [entry.path for entries in groups.values() for entry in entries] == names
