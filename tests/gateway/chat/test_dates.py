from datetime import datetime, timedelta

from gateway.chat.prompt.dates import LONGEST_PAUSE, MAX_CONVERSATIONS, ConversationDates
from gateway.chat.prompt.template import ChatTemplate
from gateway.request import Conversation, Message

EVENING = datetime(2030, 1, 1, 23, 59)
FIRST = [Message("system", "Rules"), Message("user", "Task")]
LATER = [*FIRST, Message("assistant", "Done"), Message("user", "More")]


def test_a_conversation_keeps_its_date_until_it_pauses_or_starts_anew():
    step = LONGEST_PAUSE - timedelta(minutes=1)
    times = [EVENING + n * step for n in (0, 1, 2, 2, 4, 5)]
    dates = ConversationDates(iter(times).__next__)
    other = [LATER[0], Message("user", "Another task"), *LATER[2:]]
    seen = [dates.date_of(messages) for messages in (FIRST, LATER, LATER, other, LATER, FIRST)]
    assert seen == [EVENING] * 3 + times[3:]


def test_only_the_latest_conversations_are_remembered():
    dates = ConversationDates((EVENING + timedelta(seconds=n) for n in range(10**4)).__next__)
    dates.date_of(FIRST)
    for number in range(MAX_CONVERSATIONS):
        dates.date_of([Message("user", str(number))])
    assert dates.date_of(LATER) > EVENING


def test_the_template_is_given_the_conversations_date():
    template = ChatTemplate("{% macro now() %}{{ strftime_now('%F %T.%f') }}{% endmacro %}{{ now() }}", "", "")
    first, later, anew = (template.render(Conversation(messages)).text for messages in (FIRST, LATER, FIRST))
    assert first == later != anew
