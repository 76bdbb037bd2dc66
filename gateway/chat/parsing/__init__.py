"""From the model's text to reasoning, content and tool calls, as it streams."""

from gateway.chat.formats import HARMONY
from gateway.chat.parsing.event_buffer import EventBuffer
from gateway.chat.parsing.harmony import HarmonyParser
from gateway.chat.parsing.reply import ReplyForm, ReplyParser


def parser_for(form: ReplyForm, buffer: EventBuffer) -> ReplyParser:
    """gpt-oss has a parser of its own. Every other format is a description that `ReplyParser` follows."""
    return (HarmonyParser if form.syntax.format is HARMONY else ReplyParser)(form, buffer)
