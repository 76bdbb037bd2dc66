"""An embedder or a reranker, as the daemon uses it."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from encoder.interface import InputError, TextInput
from encoder.text.declarations import ModelSettings, Task
from encoder.text.heads import Head
from encoder.text.tokenizing import InputFormat, Tokens
from ktcore.encoder_messages import Embed, Rerank

logger = logging.getLogger(__name__)

# The names that models give their prompts for each side of a search.
_PROMPTS_OF_TYPE = {"query": ("query",), "document": ("document", "passage", "corpus")}
_FOREIGN_IDS = (
    "Send text, or ids from this model's own tokenizer. LangChain's OpenAIEmbeddings sends OpenAI's ids unless it is "
    "given check_embedding_ctx_length=False."
)


@dataclass(frozen=True)
class TextModel:
    transformer: Any  # one of transformers' models
    task: Task
    head: Head
    format: InputFormat
    settings: ModelSettings
    context_length: int
    takes_token_types: bool

    def tokenize(self, task: Embed | Rerank) -> Iterator[TextInput]:
        return self._tokenize_inputs(task) if isinstance(task, Embed) else self._tokenize_pairs(task)

    def run(self, batch: Sequence[TextInput]) -> NDArray[np.float32]:
        device = self.transformer.device
        lengths = torch.tensor([len(each.tokens) for each in batch], device=device)
        prompt_lengths = torch.tensor([each.num_prompt_tokens for each in batch], device=device)
        rows: Tensor = self.head(self._forward(batch), lengths, prompt_lengths)[:, : self.settings.truncate_dim]
        return rows.cpu().numpy()

    def _forward(self, batch: Sequence[TextInput]) -> Tensor:
        """A language model's head is computed only for the last position, so its inputs are padded on the left."""
        is_generative = self.task == "text-generation"

        def padded(rows: list[list[int]], filler: int = 0) -> Tensor:
            tensors, side = list(map(torch.tensor, rows)), "left" if is_generative else "right"
            return torch.nn.utils.rnn.pad_sequence(tensors, True, filler, side).to(self.transformer.device)

        pad_id = getattr(self.transformer.config.get_text_config(), "pad_token_id", None) or 0
        mask = padded([[1] * len(each.tokens) for each in batch])
        inputs = {"input_ids": padded([each.tokens for each in batch], pad_id), "attention_mask": mask}
        if self.takes_token_types:
            inputs["token_type_ids"] = padded([each.token_types or [0] * len(each.tokens) for each in batch])
        options = {"logits_to_keep": 1, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if is_generative else {}
        output = self.transformer(**inputs, **options, return_dict=True)
        result: Tensor = output.last_hidden_state if self.task == "feature-extraction" else output.logits
        return result

    def _tokenize_inputs(self, task: Embed) -> Iterator[TextInput]:
        prompt, limit = self._prompt(task.prompt_name, task.input_type), self._limit(task.max_tokens, num_texts=1)
        prompt_length = self.format.prompt_length(prompt)
        for index, given in enumerate(task.inputs):
            param = f"{task.param}[{index}]" if task.is_list else task.param
            if isinstance(given, str):
                yield _checked(self.format.tokenize([given], prompt, limit), task.truncate, param, prompt_length)
            else:
                self._check_in_vocabulary(given, param)
                _warn_of_foreign_ids()
                yield _checked(self.format.from_ids(given, limit), task.truncate, param)

    def _tokenize_pairs(self, task: Rerank) -> Iterator[TextInput]:
        prompt, limit = self._prompt(None, None), self._limit(task.max_tokens, num_texts=2)
        for index, document in enumerate(task.documents):
            if task.max_document_tokens:
                document = self.format.first_tokens(document, min(task.max_document_tokens, limit))
            tokens = self.format.tokenize([task.query, document], prompt, limit)
            yield _checked(tokens, task.truncate, f"{task.param}[{index}]", counted="with the query, it")

    def _prompt(self, name: str | None, input_type: str | None) -> str:
        """A name must be one of the model's. A type is a hint, which a model with no prompt for it does not need."""
        prompts = self.settings.prompts
        if name is not None and name not in prompts:
            known = f"its prompts are {', '.join(prompts)}" if prompts else "it has none"
            raise InputError(f"prompt_name: this model has no prompt named {name[:80]!r}; {known}", param="prompt_name")
        suitable = (each for each in _PROMPTS_OF_TYPE.get(input_type or "", ()) if each in prompts)
        return prompts.get(name or next(suitable, None) or self.settings.default_prompt_name or "") or ""

    def _limit(self, max_tokens: int | None, num_texts: int) -> int:
        if max_tokens is None:
            return self.context_length
        if max_tokens < (least := self.format.num_added(num_texts) + num_texts):
            message = f"truncate_prompt_tokens: this model needs at least {least}, its special tokens included"
            raise InputError(message, param="truncate_prompt_tokens")
        return min(max_tokens, self.context_length)

    def _check_in_vocabulary(self, ids: list[int], param: str) -> None:
        size = self.transformer.get_input_embeddings().num_embeddings
        if (highest := max(ids, default=0)) >= size:
            message = f"{param}: token id {highest} is beyond this model's vocabulary of {size} tokens. {_FOREIGN_IDS}"
            raise InputError(message, param=param)


@functools.cache
def _warn_of_foreign_ids() -> None:
    """Once. Another tokenizer's ids that lie within the vocabulary cannot be told from the model's own."""
    logger.warning("a client sent token ids to embed, which mean nothing if another model's. %s", _FOREIGN_IDS)


def _checked(tokens: Tokens, may_truncate: bool, param: str, prompt_length: int = 0, counted: str = "it") -> TextInput:
    if not tokens.ids:
        raise InputError(f"{param}: it has no tokens, so there is nothing for this model to read", param=param)
    if not may_truncate and tokens.full_length > len(tokens.ids):
        size = tokens.full_length if tokens.counted_all else f"more than {len(tokens.ids)}"
        problem = f"this model's maximum context length is {len(tokens.ids)} tokens, but {counted} has {size} tokens"
        message = f'{param}: {problem}. Shorten it, or send "truncate": true.'
        raise InputError(message, param=param, code="context_length_exceeded")
    return TextInput(tokens.ids, tokens.types, prompt_length)
