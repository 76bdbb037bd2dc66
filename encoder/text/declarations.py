"""The settings files that sentence-transformers writes beside a model.

That library warns of a setting that it does not know, and goes on. Here such a setting refuses the model, since
embeddings that are slightly wrong look just like right ones.
"""

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from ktcore.errors import UserError
from ktcore.files.reading import read_json_object

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Task = Literal["feature-extraction", "sequence-classification", "text-generation"]

# Before release 5.4, each mode had a switch. The modes that are on are concatenated in this order.
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class Declaration(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


Declared = TypeVar("Declared", bound=Declaration)


def read_declaration(schema: type[Declared], file: Path) -> Declared:
    """A file that is absent declares the defaults."""
    try:
        return schema.model_validate(read_json_object(file) if file.is_file() else {})
    except ValidationError as error:
        first = error.errors()[0]
        setting = ".".join(map(str, first["loc"]))
        problem = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        raise UserError(f"{file} has a setting that cannot be honoured, {setting}: {problem}") from error


class ModelSettings(Declaration):
    """config_sentence_transformers.json"""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None
    # These say nothing about what the model computes.
    versions: Any = Field(None, alias="__version__")
    requirements: Any = None
    similarity_fn_name: Any = None
    keep_in_fp32_modules: Any = None  # every module is float32 here


class _Method(Declaration):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]


class _MessageMethod(_Method):
    format: Literal["flat", "structured"]  # whether a message's content is a string or a list of parts


class _Modalities(Declaration):
    text: _Method | None = None
    message: _MessageMethod | None = None  # if it is there, every input goes through the chat template


class _TemplateOptions(Declaration):
    add_generation_prompt: bool = False
    enable_thinking: bool | None = None


class _Processing(Declaration):
    chat_template: _TemplateOptions = _TemplateOptions()


class TransformerSettings(Declaration):
    """sentence_bert_config.json"""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Task | None = None
    modality_config: _Modalities = _Modalities()
    module_output_name: Literal["token_embeddings", "scores", "causal_logits"] | None = None
    processing_kwargs: _Processing = _Processing()
    unpad_inputs: bool | None = None  # changes only the speed
    # These may be there while they are empty.
    model_args: Declaration | None = None
    tokenizer_args: Declaration | None = None
    config_args: Declaration | None = None
    query_length: None = None
    document_length: None = None
    query_expansion: None = None


class PoolingSettings(Declaration):
    embedding_dimension: int = Field(validation_alias=AliasChoices("embedding_dimension", "word_embedding_dimension"))
    pooling_mode: list[PoolingMode] = Field(min_length=1)
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _as_list_of_modes(cls, given: dict[str, Any]) -> dict[str, Any]:
        switched_on = [mode for switch, mode in _POOLING_SWITCHES.items() if given.get(switch)]
        modes = given.get("pooling_mode") or switched_on or "mean"
        others = {name: value for name, value in given.items() if name not in _POOLING_SWITCHES}
        return others | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class VectorSettings(Declaration):
    """Of a module that takes the pooled vector, or the score made from it. Normalize has no more than these."""

    module_input_name: Literal["sentence_embedding", "scores"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding", "scores"] | None = None


class DenseSettings(VectorSettings):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class LayerNormSettings(Declaration):
    dimension: PositiveInt


class LogitScoreSettings(Declaration):
    true_token_id: int = Field(ge=0)
    false_token_id: int | None = Field(None, ge=0)
    module_input_name: Literal["causal_logits"] = "causal_logits"
