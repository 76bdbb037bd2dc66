"""Clients and templates name different reasoning efforts. A request gets the nearest that its template knows."""

from collections.abc import Callable, Sequence

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
HARMONY_EFFORTS = ("low", "medium", "high")  # its template prints any word, but gpt-oss knows only these


def probe_efforts(source: str, prompt_for: Callable[[str], str]) -> Sequence[str]:
    """The efforts that a template takes. `prompt_for` returns nothing if it refuses one.

    Some templates refuse the others, and some treat them as their default, which may be their highest.
    """
    default = prompt_for("probe-effort")
    prompts = {effort: prompt_for(effort) for effort in EFFORTS}
    named = [
        effort
        for effort, prompt in prompts.items()
        if prompt and (prompt != default or f"'{effort}'" in source or f'"{effort}"' in source)
    ]
    if not default:
        return named or EFFORTS
    if default in (prompts[effort] for effort in named):
        return ["none", *named]
    # The default has no name. It is taken for the middle of the scale, if that is free.
    return EFFORTS if "medium" in named else ["none", "medium", *named]


def nearest_effort(wanted: str, known: Sequence[str]) -> str:
    """Of two that are equally near, the higher. `none` turns thinking off, so it stands in for no other."""
    candidates = [effort for effort in known if effort != "none"]
    if wanted in known or wanted not in EFFORTS or not candidates:
        return wanted
    return min(candidates, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(wanted) - 0.25))
