"""What the page draws. It makes an element of each node and a text node of each string, and parses no HTML."""

from typing import NamedTuple


class Element(NamedTuple):
    tag: str
    attributes: dict[str, str]
    children: list["Node"]


Node = Element | str


def element(tag: str, *children: Node, kind: str = "") -> Element:
    """`kind` is its CSS class."""
    return Element(tag, {"class": kind} if kind else {}, list(children))


def append(parent: Element, node: Node) -> None:
    """Joins neighbouring strings."""
    if isinstance(node, str) and parent.children and isinstance(last := parent.children[-1], str):
        parent.children[-1] = last + node
    elif node:
        parent.children.append(node)
