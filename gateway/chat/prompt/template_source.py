"""Templates that ship in GGUF files are often written for llama.cpp's Jinja, which lets them change a list in place.

transformers' sandbox forbids that. A list that belongs to a namespace can be replaced instead, to the same effect.
"""

import re

_APPEND = re.compile(r"(\{%-?\s*)set\s+\w+\s*=\s*(\w+\.\w+)\.append\(([^%]*?)\)(\s*-?%\})")
_POP_FIRST = re.compile(r"(\{%-?\s*)set\s+(\w+)\s*=\s*(\w+\.\w+)\.pop\(0\)(\s*-?%\})")


def without_list_mutation(source: str) -> str:
    source = _APPEND.sub(r"\1set \2 = \2 + [\3]\4", source)
    return _POP_FIRST.sub(r"\1set \2, \3 = \3[0], \3[1:]\4", source)
