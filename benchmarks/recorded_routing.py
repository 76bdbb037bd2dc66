"""Records which experts a real model chooses, in conversations that keep changing between code and prose."""

import itertools
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray

Routing = NDArray[np.int16]  # [conversation, turn, token, layer, choice], with each token's best expert first

CONVERSATIONS = 6
PROMPT_TOKENS, TURN_TOKENS = 128, 512  # the rest of a turn is its reply
_CHARACTERS_PER_TURN = 16 * TURN_TOKENS  # more than any tokenizer needs
_ROOT, _LIBRARY = Path(__file__).parent.parent, Path(sysconfig.get_path("stdlib"))


def _joined(paths: Iterable[Path]) -> str:
    return "\n".join(path.read_text() for path in sorted(paths))


def _subjects() -> list[str]:
    """Text that every checkout has. A conversation has one turn on each subject."""
    return [
        _joined(_LIBRARY.glob("[a-h]*.py")),
        "\n".join(topics.values()),
        _joined((_ROOT / "cpp_ext/src").rglob("*.cpp")),
        _joined((_ROOT / "docs").glob("*.md")),
        _joined(path for path in (_ROOT / "gateway").rglob("*.js") if path.stat().st_size < 20_000),
        _joined(_LIBRARY.glob("LICENSE.txt")) + (_ROOT / "LICENSE").read_text(),
    ]


def _conversation(number: int, subjects: list[str], tokenizer: Any) -> list[int]:
    """Each conversation has its own passages, in its own order."""
    turns = []
    for subject in np.random.default_rng(number).permutation(len(subjects)):
        text = subjects[subject][len(subjects[subject]) * number // (CONVERSATIONS + 1) :]
        turns.append(tokenizer.encode(text[:_CHARACTERS_PER_TURN])[:TURN_TOKENS])
    return list(itertools.chain(*turns))


def record(name: str) -> Routing:
    """A causal model routes a given text in one prefill just as it would while writing it."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model, subjects = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name), _subjects()
    chosen: list[torch.Tensor] = []

    def keep(_module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        _, ids, weights = inputs
        chosen.append(ids.gather(1, weights.argsort(dim=1, descending=True, stable=True)))

    for path, module in model.named_modules():
        if path.endswith(".experts"):
            module.register_forward_pre_hook(keep)
    conversations = []
    for number in range(CONVERSATIONS):
        with torch.inference_mode():
            model(torch.tensor([_conversation(number, subjects, tokenizer)]), use_cache=False)
        conversations.append(np.split(torch.stack(chosen, 1).numpy(), len(subjects)))
        chosen.clear()
    return np.array(conversations, np.int16)
