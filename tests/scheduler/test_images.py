"""Requests with images. The rig checks every reply against one worked out from the images' own rows."""

from dataclasses import replace
from itertools import pairwise

import pytest

from ktcore.messages import ImageRows, RowsWanted
from scheduler.policy import Scheduler
from scheduler.request import Request
from scheduler.whole_spans import MOST_STEPS_SAVING
from tests.scheduler.model_engine import ROW_BYTES, engine_ready, image, submission
from tests.scheduler.rig import Rig
from tests.scheduler.test_pacing import SLOW, SMALL, Simulation

PROMPT = [1] * 30
CAT, DOG = image(6, 12, "cat"), image(6, 12, "dog")
KINDS = [{}, {"windows": (5,)}, {"states": 4}, {"needs_whole_spans": True}]
RESUMING_KINDS = [{}, {"states": 4}, {"windows": (5,), "needs_whole_spans": True, "chunk_size": 64}]


def run_without_answering(rig):
    rig.send()
    while rig.is_busy:
        assert len(rig.steps) < 1000, "the scheduler spins"
        rig.advance(1)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("is_restarted", [False, True])
def test_only_the_same_image_is_a_hit_and_a_hit_needs_no_rows(kind, is_restarted):
    rig = Rig(num_pages=64, has_tiers=True, **kind)
    others = [DOG, replace(CAT, grid=(3, 4)), replace(CAT, first_row=12), image(7, 12), image(6, 11)]
    for index, spans in enumerate([[CAT], [], *([other] for other in others)]):
        reply = rig.submit(str(index), PROMPT, 2, images=spans)
        rig.finish()
        assert reply.num_cached_tokens <= 4
        if is_restarted:
            rig.restart_engine()
    again = rig.submit("again", PROMPT, 2, images=[CAT])
    rig.finish()
    assert again.num_cached_tokens == 28 and not rig.positions_asked_by("again")


@pytest.mark.parametrize("kind", RESUMING_KINDS, ids=str)
@pytest.mark.parametrize("has_stop_token", [False, True])
def test_the_next_turn_resumes_past_the_image_though_it_drops_the_end_of_the_prompt(kind, has_stop_token):
    rig = Rig(num_pages=64, **kind)
    history, end_of_turn = [1] * 46 + [2] * 3, [9] * has_stop_token
    for turn in range(3):
        history += [3] * turn + end_of_turn
        reply = rig.submit(str(turn), [*history, 4, 4, 4, 5, 5], 3, stop_tokens=[9], images=[image(6, 40)])
        rig.finish()
        history += [4, 4, 4, 6, 6]
        assert not turn or (reply.num_cached_tokens >= 46 and not rig.positions_asked_by(str(turn)))


@pytest.mark.parametrize("kind", RESUMING_KINDS, ids=str)
def test_another_question_about_an_image_resumes_at_its_last_page(kind):
    rig = Rig(num_pages=64, **kind)
    for token in (2, 3):
        reply = rig.submit(str(token), [1] * 46 + [token] * 20, 2, images=[image(6, 40)])
        rig.finish()
    assert reply.num_cached_tokens == 44 and rig.positions_asked_by("3") == [44, 45]


@pytest.mark.parametrize("start", [0, 6])
def test_conversations_with_images_take_turns_for_the_snapshot_slots_and_all_resume_from_disk(start):
    rig = Rig(num_pages=400, max_batch_size=8, has_tiers=True, states=4)
    for token in range(4):
        rig.submit(f"first {token}", [token] * 41, 1, images=[image(start, 12)])
        rig.finish()
    rig.restart_engine(num_snapshots=2)
    replies = [rig.submit(str(token), [token] * 50, 1, images=[image(start, 12)]) for token in range(4)]
    rig.finish()
    assert [reply.num_cached_tokens for reply in replies] == [40] * 4


def test_rows_are_fetched_from_the_prefix_hit_on():
    rig = Rig()
    rig.submit("first", PROMPT[:19], 1, images=[CAT])
    rig.finish()
    rig.submit("next", PROMPT, 1, images=[CAT, image(20, 5, "dog")])
    rig.finish()
    assert rig.positions_asked_by("next") == [16, 17, 20, 21, 22, 23, 24]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_choices_fetch_an_image_once(kind):
    rig = Rig(**kind)
    for seed in range(4):
        rig.submit(str(seed), PROMPT, 2, images=[CAT], client="call", seed=seed)
    rig.finish()
    assert rig.asked[0] == RowsWanted("0", 6, 12) and sum(each.count for each in rig.asked) == 12


def test_a_request_computes_up_to_its_image_and_holds_nobody_up():
    rig = Rig()
    waiting, chat = rig.submit("image", PROMPT, 2, images=[CAT]), rig.submit("chat", PROMPT, 9)
    run_without_answering(rig)
    assert chat.finish_reason and not waiting.tokens
    assert sum(chunk.count for chunk in rig.chunks_of("image")) == CAT.start
    assert rig.scheduler.next_step() is None and not rig.scheduler.ask_for_rows()
    rig.finish()


@pytest.mark.parametrize("limits", [{"max_batch_size": 1}, {"max_batch_size": 2}, {"num_pages": 16}], ids=str)
def test_a_chat_runs_while_every_place_or_page_waits_for_the_encoder(limits):
    rig = Rig(**limits)
    for index in range(12):
        rig.submit(str(index), PROMPT, 2, images=[image(0, 12, str(index))])
    run_without_answering(rig)
    chat = rig.submit("chat", [2] * 20, 5)
    run_without_answering(rig)
    assert chat.finish_reason
    rig.finish()


@pytest.mark.parametrize("images", [[], [CAT]], ids=["text", "image"])
def test_a_stream_that_gave_its_place_to_an_image_goes_on_while_that_is_encoded(images):
    rig = Rig(num_pages=64, max_batch_size=1)
    stream = rig.submit("stream", PROMPT, 90, images=images)
    rig.send()
    if images:
        rig.answer()
    rig.advance(5)
    rig.submit("image", [2] * 30, 2, images=[DOG])
    run_without_answering(rig)
    assert rig.positions_asked_by("image") and stream.finish_reason
    rig.finish()


@pytest.mark.parametrize("has_tiers", [False, True])
def test_a_chat_takes_no_idle_place_that_would_be_taken_back_at_once(has_tiers):
    rig = Rig(num_pages=64, max_batch_size=2, has_tiers=has_tiers)
    for client in ("mine", "other"):
        rig.submit(client, PROMPT, 2, images=[image(0, 12, client)], client=f"{client}/image")
        run_without_answering(rig)
    chat = rig.submit("chat", [2] * 20, 9, client="mine/chat")
    run_without_answering(rig)
    assert chat.finish_reason and rig.scheduler.num_preemptions == 1
    assert rig.positions_asked_by("other") == list(range(12))
    rig.finish()


def test_a_preempted_request_takes_back_what_it_asked_for_and_asks_again():
    rig = Rig(max_batch_size=1)
    rig.submit("image", PROMPT, 2, images=[CAT])
    run_without_answering(rig)
    rig.submit("urgent", [2] * 5, 2, priority=-1)
    run_without_answering(rig)
    assert [(each.start, each.count) for each in rig.asked] == [(6, 12), (0, 0), (6, 12)]
    rig.finish()


def test_a_long_image_is_fetched_a_little_ahead_and_computed_in_whole_chunks(monkeypatch):
    monkeypatch.setattr("scheduler.image_rows.SLICE_BYTES", 2 * ROW_BYTES)
    rig = Rig(num_pages=64, chunk_size=16)
    rig.submit("image", [1] * 161, 1, images=[image(0, 160)])
    rig.send()
    while not rig.steps:
        assert len(rig.unanswered) <= 4
        rig.answer()
        rig.send()
    assert len(rig.positions_asked_by("image")) <= 3 * 16
    rig.finish()
    assert [chunk.count for chunk in rig.chunks_of("image")] == [16] * 10 + [1]
    assert rig.positions_asked_by("image") == list(range(160))


@pytest.mark.parametrize("length", [9, 16])
def test_whole_spans_share_the_steps_with_streams_and_a_long_prompt(length):
    rig = Rig(num_pages=400, chunk_size=16, needs_whole_spans=True)
    rig.submit("stream", [3], 80)
    rig.submit("long", [2] * 600, 1)
    for name in "ab":
        rig.submit(name, [1] * (6 * length + 1), 1, images=[image(i * length, length, name) for i in range(6)])
    rig.finish()
    served = [{chunk.request_id: chunk.count for chunk in step.chunks} for step in rig.steps]
    last = max(index for index, counts in enumerate(served) if counts.keys() & {"a", "b"})
    assert all("stream" in one | other for one, other in pairwise(served[: last + 1]))
    assert 0.5 < sum(counts.get("long", 0) for counts in served[: last + 1]) / (6 * length) < 3


@pytest.mark.parametrize("costs", [SMALL, SLOW], ids=["small", "slow"])
def test_a_stream_advances_between_whole_spans_and_none_of_them_waits_long(costs):
    simulation = Simulation(costs, needs_whole_spans=True)
    simulation.start_stream()
    simulation.submit("images", 841, images=[image(280 * index, 280) for index in range(3)])
    while not simulation.token_times["images"]:
        simulation.advance()
        for each in simulation.scheduler.ask_for_rows():
            simulation.scheduler.receive_rows(
                ImageRows("images", each.start, each.count, bytes(each.count * ROW_BYTES))
            )
    assert all(step.chunks[0].request_id == "stream" for step in simulation.steps)
    long_steps = [step.step_id for step in simulation.steps if step.chunks[-1].count >= 280]
    assert len(long_steps) == 3
    assert all(2 < later - earlier <= MOST_STEPS_SAVING + 1 for earlier, later in pairwise(long_steps))


def test_rows_of_the_wrong_width_end_only_their_request():
    rig = Rig()
    rig.submit("image", PROMPT, 2, images=[CAT])
    rig.submit("chat", PROMPT, 2)
    rig.send()
    [update] = rig.scheduler.receive_rows(ImageRows("image", 6, 12, bytes(12 * 8)))
    assert "the vision tower does not match the model" in update.error
    del rig.replies["image"]
    rig.finish()


@pytest.mark.parametrize(
    ("spans", "features", "fault"),
    [
        ([CAT], {"image_row_bytes": 0}, "takes no images"),
        ([image(25, 6)], {}, "outside the prompt"),
        ([image(-1, 6)], {}, "outside the prompt"),
        ([image(3, 0)], {}, "malformed"),
        ([CAT, image(17, 2)], {}, "out of order"),
        ([image(0, 17)], {"needs_whole_spans": True}, "--chunk-size"),
    ],
)
def test_unfit_spans_are_refused(spans, features, fault):
    scheduler = Scheduler(engine_ready(**features))
    assert fault in scheduler.submit(Request(submission("a", PROMPT, 1, images=spans))).error
