"""Write grammars in llguidance's Lark dialect, for JSON and for calls in any `CallFormat`."""

import re
from collections.abc import Mapping, Sequence

from llguidance import LLMatcher, LLTokenizer

from gateway.chat.formats import HARMONY, CallFormat, fill, json_dumps, literals
from gateway.chat.json_schema import JsonSchema, standalone
from gateway.chat.parsing.values import Argument, Parameter, Signature
from ktcore.grammar import TooComplex

MAX_GRAMMAR_BYTES = 8 * 2**20
MAX_UNORDERED_ARGUMENTS = 64  # a rule's parameter has a bit for each
# An argument by itself repeats the definitions that it uses, so a large schema is better left whole.
_LARGEST_UNORDERED_SCHEMA = 2**15

# Enough to indent, and too little for a model to fill its reply with.
_SPACE = r"[ \t]{1,2}|\n{1,2}[ \t]{0,40}"
_JSON_OPTIONS = {"whitespace_pattern": _SPACE, "lenient": True}
_LEADING_SPACE = r"/[ \n]{1,4}/?"
_MARK = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])")
# Rules about an object as a whole, which a grammar that is written argument by argument does not express.
_OBJECT_RULES = frozenset(
    {"not", "if", "enum", "const", "minProperties", "maxProperties", "patternProperties", "propertyNames"}
    | {"dependentRequired", "dependentSchemas", "dependencies"}
)


class Rules:
    """Owns the rules of one grammar. Each method returns an expression, and adds the rules that it refers to."""

    def __init__(self, calls: CallFormat, added_tokens: Mapping[str, int], tokenizer: LLTokenizer) -> None:
        self._format = calls
        self._added_tokens = added_tokens
        self._tokenizer = tokenizer
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._size = 0
        self.hints: set[str] = set()  # words for what the rules leave out

    def grammar(self, start: str) -> str:
        return LLMatcher.grammar_from_lark("\n".join([f"start: {_LEADING_SPACE} ({start})", *self._lines]))

    def json(self, schema: JsonSchema) -> str:
        return self._named("rule", "%json " + json_dumps({**schema, "x-guidance": _JSON_OPTIONS}))

    def answer(self, body: str) -> str:
        return f"{self._text(self._format.answer_lead)} {body}"

    def calls(self, alternatives: list[str], is_one_call: bool, is_beside_answer: bool = False) -> str:
        call = self._named("rule", " | ".join(alternatives))
        is_one_call |= self._format is HARMONY  # where the mark after a call is an end token
        more = "" if is_one_call else f"({self._text(self._format.separator)} {call})*"
        opening = self._text(self._format.opening)
        if self._format.bare_lead == "":  # the format's mark is optional, but only it tells a call from a JSON answer
            opening = f"({self._text(self._format.other_leads[0])}){'' if is_beside_answer else '?'}"
        return f"{opening} {call} {more} {self._text(self._format.closing)}"

    def call(self, name: str, schema: JsonSchema, any_order: bool = False) -> str:
        calls = self._format
        pattern = calls.call.replace("{object}", f'{{"name": {{json}}, "{calls.arguments_key}": {{arguments}}}}')
        before, after = pattern.split("{arguments}")
        arguments = (self._tagged_arguments if calls.argument else self._json_arguments)(schema, any_order)
        return self._named("rule", f"{self._call_start(before, name)} {arguments} {self._text(after)}")

    def _call_start(self, pattern: str, name: str) -> str:
        if "{id}" not in pattern:
            return self._text(fill(pattern, name=name, json=json_dumps(name)))
        if self._format.id_holds_name:
            head, middle = literals(pattern)
            numberless = self._format.id.format(name=name, number="")
            return f"{self._text(head + numberless)} /[0-9]{{1,6}}/ {self._text(middle)}"
        head, id_lead, middle = literals(pattern)
        return f"{self._text(head + name)} ({self._text(id_lead)} /[a-zA-Z0-9]{{9}}/)? {self._text(middle)}"

    def _json_arguments(self, root: JsonSchema, any_order: bool) -> str:
        """llguidance keeps properties in their schema's order, so for any other the object is written out here."""
        signature = Signature(root) if any_order and len(json_dumps(root)) <= _LARGEST_UNORDERED_SCHEMA else None
        if signature is None or not _is_plain_object(signature):
            return self.json({**root, "type": "object"})
        space = f"/{_SPACE}/?"
        comma = f'"," {space}'
        members = [
            (f'{self._text(json_dumps(key))} {space} ":" {self._spaced_json(each.schema, root)}', each.is_required)
            for key, each in signature.overloads[0].items()
        ]
        return f'"{{" {space} {self._in_any_order(members, comma)} "}}"'

    def _spaced_json(self, schema: object, root: JsonSchema) -> str:
        return f"/{_SPACE}/? {self.json(standalone(schema, root))} /{_SPACE}/?"

    def _tagged_arguments(self, root: JsonSchema, any_order: bool) -> str:
        signature = Signature(root)
        self.hints |= {f"{keyword} over all of a call's arguments" for keyword in _object_rules(signature)}
        overloads = [self._tagged_overload(each, signature, root, any_order) for each in signature.overloads]
        return "(" + " | ".join(overloads) + ")" if overloads else self.json({"enum": []})

    def _tagged_overload(
        self, arguments: Mapping[str, Argument], signature: Signature, root: JsonSchema, any_order: bool
    ) -> str:
        before, between, after = literals(self._format.argument)
        if not arguments and not any("properties" in schema for branch in signature.branches for schema in branch):
            return rf'({self._text(before)} /[^\s<>"]+/ {self._text(between)} {self._free_text(after)})*'
        members = [
            (
                f"{self._text(before + key + between)} {self._tagged_value(each, signature.parameters[key], root)}",
                each.is_required,
            )
            for key, each in arguments.items()
        ]
        if any_order and len(members) <= MAX_UNORDERED_ARGUMENTS:
            return self._in_any_order(members, "")
        return self._named("rule", " ".join(f"({body}){'' if needed else '?'}" for body, needed in members) or '""')

    def _tagged_value(self, argument: Argument, as_parsed: Parameter, root: JsonSchema) -> str:
        after = literals(self._format.argument)[-1]
        if as_parsed.is_free_text:
            return self._free_text(after)
        if as_parsed.options and argument.parameter.options:
            options = " | ".join(self._text(option + after) for option in argument.parameter.options)
            return self._named("rule", options)
        return f"{self.json(standalone(argument.schema, root))} {self._text(after)}"

    def _in_any_order(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each member at most once. The required ones keep their order, and the others may come anywhere.

        The rule's parameter has a bit set for each member that has been written.
        """
        if not members:
            return '""'
        name, alternatives, last_required = f"members_{len(self._lines)}", [], "true"
        for bit, (body, is_required) in enumerate(members):
            member = f"{self._named('rule', body)} {name}::set_bit({bit})"
            is_due = f"and(bit_clear({bit}), {last_required if is_required else 'true'})"
            if separator:
                alternatives.append(f"{member} %if and(is_zeros(_), {is_due})")
                member, is_due = f"{self._named('rule', separator)} {member}", f"and(ne(_, 0), {is_due})"
            alternatives.append(f"{member} %if {is_due}")
            last_required = f"bit_set({bit})" if is_required else last_required
        self._add(f"{name}::_ : " + " | ".join([*alternatives, f'"" %if {last_required}']))
        return f"{name}::0"

    def _free_text(self, after: str) -> str:
        """The lexer never goes back, so the text and the letters that end it must be one terminal."""
        closing = re.escape(after.strip()).replace("/", r"\/")
        first, *rest = self._pieces(after)
        ending, rest = (first, rest) if first.startswith('"') else ("", [first, *rest])
        return " ".join([self._named("TEXT", f"(/(?s:.*)/ & ~/(?s:.*){closing}(?s:.*)/) {ending}"), *rest])

    def _text(self, text: str) -> str:
        return " ".join(self._pieces(text))

    def _pieces(self, text: str) -> list[str]:
        """To llguidance a special token has no letters, so it is named by its id."""
        pieces, letters = [], ""
        for part in _MARK.split(text):
            token = self._added_tokens.get(part)
            if token is not None and self._tokenizer.is_special_token(token):
                pieces += [json_dumps(letters), f"<[{token}]>"]
                letters = ""
            else:
                letters += part
        return [piece for piece in (*pieces, json_dumps(letters)) if piece != '""']

    def _named(self, kind: str, body: str) -> str:
        if body not in self._names:
            self._names[body] = f"{kind}_{len(self._names)}"
            self._add(f"{self._names[body]}: {body}")
        return self._names[body]

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line)
        if self._size > MAX_GRAMMAR_BYTES:
            raise TooComplex(f"its grammar takes more than {MAX_GRAMMAR_BYTES // 2**20} MiB")


def _object_rules(signature: Signature) -> set[str]:
    return {keyword for branch in signature.branches for schema in branch for keyword in _OBJECT_RULES & schema.keys()}


def _is_plain_object(signature: Signature) -> bool:
    """Whether it lists its arguments, few enough and some of them optional, and says nothing else about them."""
    if len(signature.overloads) != 1 or _object_rules(signature):
        return False
    [arguments], [branch] = signature.overloads, signature.branches
    is_open = any(schema.get("additionalProperties", False) is not False for schema in branch)
    has_optional = not all(argument.is_required for argument in arguments.values())
    return has_optional and not is_open and len(arguments) <= MAX_UNORDERED_ARGUMENTS
