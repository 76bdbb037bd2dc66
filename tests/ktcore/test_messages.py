import math
from typing import get_args

import msgpack
import pytest

from ktcore import encoder_messages as e
from ktcore import messages as m

SAMPLING = m.Sampling(temperature=0.7, top_p=0.9, top_k=40, seed=2**64 - 1, num_logprobs=2)
SCORE = m.TokenScore(-0.1234567890123, [3, 4], [-0.1, -math.inf])
EXAMPLES = [
    m.Submit("é-1", [1, 2, 300_000], SAMPLING, max_tokens=0, stop_tokens=[7], score_prompt=True),
    m.Submit("a", [1] * 7, SAMPLING, 1, [], images=[m.ImageSpan(1, 6, b"\xff", 0, (2, 3))]),
    m.RowsWanted("a", 1, 2),
    m.ImageRows("a", 1, 2, bytes(range(248, 256))),
    m.Cancel("a"),
    m.Serving(4096, 49155),
    m.Serving(
        64, 9, "id", m.PlacementReport("cpu", 2, 0, "none", 64, {"cpu": {"output": 5}}, [m.TierFill("disk", 1, 2**40)])
    ),
    m.Loading("kt-engine", "loading weights", 0.25),
    m.NotServing("the engine stopped"),
    m.Progress([m.RequestUpdate("a", [5], 16, [SCORE], [SCORE, SCORE], "stop")], 1, 2, 0.25),
    m.Step(9, ["b"], [m.Admission("a", [1, 2], SAMPLING, 2)], [m.ScheduledChunk("a", 0, 2, [[11], [-1, 3]])]),
    m.Step(9, [], [], [], [m.ScheduledCheckpoint("a", 16, 0)], [2], snapshot_saves=[m.SnapshotSave(0, b"\xff", True)]),
    m.Step(9, [], [], [], fetches=[m.Fetch(m.Transfer([], [], 2), m.SnapshotSearch(1, [None, b"\xff"]))]),
    m.Step(9, [], [], [], saves=[m.Transfer([3], [bytes(range(224, 256))])]),
    m.Step(9, [], [], [], moves=[m.PageMove(8, 2)], num_used_pages=9),
    m.Fetched(1, 2, b"\xff"),
    m.Profile(expert_load=[(3, [0, 5])]),
    m.Submit("a", [1], m.Sampling(logit_bias=[(7, -1.5)], thought=m.Thought("<", ">", True, 9)), 1, []),
    m.EngineReady(
        256, 16, 131072, 49155, 512, 8, groups=[m.CacheGroup("window", 9, 16, 128)], snapshot_keys=[None, b"k"]
    ),
    m.StepResult(9, [m.ChunkResult("a", [5], [SCORE]), m.ChunkResult("b", [], error="NaN logits")]),
    e.Call(1, "a", e.Describe(b"\x89PNG"), ["key 1"]),
    e.Call(1, "a", e.Encode(b"\x89PNG", b"\xff")),
    e.Call(1, "a", e.Embed(["12", [1, 2]], truncate=True)),
    e.Call(1, "a", e.Rerank("é", ["b"])),
    e.NextSlice(1),
    e.CancelCall(1),
    e.StillWorking(),
    e.EncoderReady({"a": e.EncoderInfo("tower", "cpu", 8, identity=b"\xff")}, {"b": "it has no processor"}),
    e.Described(1, e.ImageLayout(b"\xff", [5, 6, 6], [e.ImageRun(1, 2, 0, (1, 2))])),
    e.RowSlice(1, (2, 1), 1, b"\x00\x00\x80\xff"),
    e.CallFailed(1, "it is cut off", True),
]


def test_every_kind_of_message_has_an_example():
    assert {type(message) for message in EXAMPLES} == set(get_args(m.Message))


@pytest.mark.parametrize("message", EXAMPLES, ids=lambda message: type(message).__name__)
def test_a_message_survives_the_wire_exactly(message):
    assert m.decode(m.encode(message)) == message


def test_the_wire_format_is_plain_msgpack():
    assert msgpack.unpackb(m.encode(m.Cancel("a"))) == [m.PROTOCOL_VERSION, "Cancel", {"request_id": "a"}]


def test_another_version_is_refused_with_both_numbers():
    frame = msgpack.packb([99, "Cancel", {"request_id": "a"}])
    with pytest.raises(m.ProtocolError, match=f"version 99, and this release {m.PROTOCOL_VERSION}"):
        m.decode(frame)


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        b"\xc1",
        m.encode(m.Cancel("a"))[:-1],
        m.encode(m.Cancel("a")) + b"\x00",
        msgpack.packb(7),
        msgpack.packb([m.PROTOCOL_VERSION, "Unknown", {}]),
        msgpack.packb([m.PROTOCOL_VERSION, ["Cancel"], {}]),
        msgpack.packb([m.PROTOCOL_VERSION, "Cancel", {}]),
        msgpack.packb([m.PROTOCOL_VERSION, "Cancel", {"request_id": [1]}]),
    ],
)
def test_a_malformed_frame_is_a_protocol_error(frame):
    with pytest.raises(m.ProtocolError, match="malformed"):
        m.decode(frame)
