"""Loads an embedder or a reranker as its files declare it, or refuses it. No code of a model's own is ever run."""

from pathlib import Path
from typing import Any

import torch
import transformers

from encoder.interface import TextInput
from encoder.packed_linear import pack_linears
from encoder.text.declarations import ModelSettings, Task, TransformerSettings, read_declaration
from encoder.text.heads import Head, activation_named
from encoder.text.model import TextModel
from encoder.text.tokenizing import input_format
from ktcore.errors import UserError
from ktcore.files.naming import CONFIG_FILE
from ktcore.files.reading import read_json_object
from ktcore.files.text_encoders import MODEL_SETTINGS_FILE, TRANSFORMER_SETTINGS_FILES, kind_of_folder, read_modules

_AUTO_CLASSES = {
    "feature-extraction": "AutoModel",
    "sequence-classification": "AutoModelForSequenceClassification",
    "text-generation": "AutoModelForCausalLM",
}
_ENCODER_DECODERS = ("t5", "mt5", "umt5")  # only the encoder of these embeds
_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_NO_LIMIT = 10**9  # a tokenizer with no maximum length claims a far larger one


def load_text_encoder(folder: Path, device: str) -> TextModel:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        return _load(folder, device)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers' complaints about a model's files share no class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"transformers cannot run {folder}: {cause}") from error


def _load(folder: Path, device: str) -> TextModel:
    first, *modules = read_modules(folder)
    base, is_reranker = folder / first.path, kind_of_folder(folder) == "reranker"
    settings = _read_model_settings(folder / MODEL_SETTINGS_FILE)
    files = [base / name for name in TRANSFORMER_SETTINGS_FILES]
    declared = read_declaration(TransformerSettings, next(filter(Path.is_file, files), files[0]))
    task = declared.transformer_task or ("sequence-classification" if is_reranker else "feature-extraction")
    if is_reranker == (task == "feature-extraction"):
        raise UserError(f"{folder} declares a {settings.model_type} for {task}, which is not supported")
    head = Head(folder, modules, task)
    _refuse_own_code(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, **_LOCAL)
    transformer = _load_transformer(base, task, tokenizer)
    if device == "cpu":
        pack_linears(transformer.base_model)
    if is_reranker:
        head.layers.append(activation_named(_score_activation(settings, transformer.config), folder))
    model = TextModel(
        transformer.to(device),
        task,
        head.to(device),
        input_format(tokenizer, declared, num_texts=2 if is_reranker else 1),
        settings,
        _context_length(base, declared, tokenizer, transformer),
        takes_token_types="token_type_ids" in tokenizer.model_input_names,
    )
    with torch.inference_mode():
        width = model.run([TextInput([0]), TextInput([0, 0])]).shape[1]
    if is_reranker and width != 1:
        raise UserError(f"{folder} is a classifier with {width} labels, and a reranker must give one score")
    return model


def _read_model_settings(file: Path) -> ModelSettings:
    settings = read_declaration(ModelSettings, file)
    if settings.default_prompt_name not in (None, *settings.prompts):
        raise UserError(f"{file} has no prompt named {settings.default_prompt_name!r}, its default_prompt_name")
    return settings


def _refuse_own_code(base: Path) -> None:
    """transformers may have a class for the same `model_type`, and would use it though it computes something else."""
    for file in filter(Path.is_file, (base / CONFIG_FILE, base / "tokenizer_config.json")):
        if read_json_object(file).get("auto_map"):
            raise UserError(f"{file} asks for the model's own Python code (auto_map), which is never run")


def _load_transformer(base: Path, task: Task, tokenizer: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(base, **_LOCAL)
    config.use_cache = False
    if getattr(config, "position_embedding_type", None) in ("relative_key", "relative_key_query"):
        raise UserError(f"{base / CONFIG_FILE} has a relative position_embedding_type, which transformers has dropped")
    if task == "sequence-classification" and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id  # a decoder's classifier finds the last token by it
    needs_encoder = task == "feature-extraction" and config.model_type in _ENCODER_DECODERS
    auto_class = getattr(transformers, "AutoModelForTextEncoding" if needs_encoder else _AUTO_CLASSES[task])
    transformer, report = auto_class.from_pretrained(
        base, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **_LOCAL
    )
    # transformers would fill these with random numbers. An embedder never reads BERT's pooler.
    unused = ("pooler.",) if task == "feature-extraction" else ()
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise UserError(f"{base} lacks the tensor {missing[0]}")
    return transformer.eval()


def _score_activation(settings: ModelSettings, config: Any) -> str:
    """It has been declared in three places over the years."""
    return (
        settings.activation_fn
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )


def _context_length(base: Path, declared: TransformerSettings, tokenizer: Any, transformer: Any) -> int:
    num_positions = getattr(transformer.config.get_text_config(), "max_position_embeddings", -1)
    length = declared.max_seq_length or min(
        tokenizer.model_max_length, _NO_LIMIT if num_positions < 0 else num_positions
    )
    table = getattr(getattr(transformer.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding):  # RoBERTa's positions start after its padding index
        length = min(length, table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1))
    if length >= _NO_LIMIT:
        raise UserError(f"{base} declares no maximum length; set max_seq_length in {TRANSFORMER_SETTINGS_FILES[0]}")
    return int(length)
