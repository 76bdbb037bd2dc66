"""A body beyond the usual limit, which only images can make, is parsed piece by piece."""

import base64
import json
import random

import pytest

from gateway.errors import ApiError
from gateway.http import body

LETTERS = base64.encodebytes(random.Random(0).randbytes(3000)).decode()


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(body, "MAX_BODY_BYTES", 50_000)


@pytest.mark.parametrize("seed", range(20))
def test_it_reads_as_it_would_in_one_piece(seed):
    rng, ends = random.Random(seed), ["", "", '"', "\\", '\\"', "data:image/png;base64,", "😀", '", "']
    odd = [rng.choice(ends) + LETTERS + rng.choice(ends) for _ in range(9)]
    document = {"images": [LETTERS, f"data:;base64,{LETTERS}"] * 10, "odd": odd, LETTERS: [1, None, "é"]}
    text = json.dumps(document, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
    assert body.parse_object(text.replace("/", rng.choice(["/", "\\/"])).encode()) == document


@pytest.mark.parametrize("value", ["a b" * 20_000, [0] * 20_000, LETTERS * 13])
def test_all_else_keeps_the_usual_limit(value):
    with pytest.raises(ApiError, match="apart from images") as caught:
        body.parse_object(json.dumps({"images": [LETTERS] * 20, "other": value}).encode())
    assert caught.value.status == 413


def test_one_that_is_cut_off_is_a_400():
    with pytest.raises(ApiError, match="not valid JSON"):
        body.parse_object(json.dumps({"images": [LETTERS] * 20}).encode()[:-100])
