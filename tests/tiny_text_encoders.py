"""Tiny random embedders and rerankers, as folders in the layout that sentence-transformers saved before release 5."""

import json
import string

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH = 16
MAX_LENGTH = 32
_LETTERS = string.ascii_letters + string.digits
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *".,:?", *("##" + each for each in _LETTERS)]
_SIZES = {
    "vocab_size": len(TOKENS),
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.4,  # at the usual 0.02, every text would get nearly the same result
}
MEAN = ("Pooling", {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True})
NORMALIZE = ("Normalize", None)


def write_embedder(folder, modules=(MEAN, NORMALIZE), *, architecture="bert", transformer=None, settings=None):
    """A token is a letter or digit. `modules` has the type and config of each that follows the transformer."""
    _write_transformer(folder, transformers.AutoModel, architecture)
    write_modules(folder, modules, {"max_seq_length": MAX_LENGTH, **(transformer or {})}, settings or {})
    return folder


def write_reranker(folder, *, architecture="bert", auto_class=None, **config):
    auto_class = auto_class or transformers.AutoModelForSequenceClassification
    _write_transformer(folder, auto_class, architecture, **{"num_labels": 1, **config})
    return folder


def write_modules(folder, modules, transformer, settings):
    listed = [("Transformer", "")]
    for number, (kind, config) in enumerate(modules, 1):
        listed.append((kind, f"{number}_{kind}"))
        if config is not None:
            write_json(folder / f"{number}_{kind}/config.json", config)
        if weights := _random_weights(kind, config):
            save_file(weights, folder / f"{number}_{kind}/model.safetensors")
    entries = [
        {"idx": number, "name": str(number), "path": path, "type": _import_path(kind)}
        for number, (kind, path) in enumerate(listed)
    ]
    write_json(folder / "modules.json", entries)
    write_json(folder / "sentence_bert_config.json", transformer)
    write_json(folder / "config_sentence_transformers.json", {"__version__": {}, **settings})


def write_json(file, value):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(value))


def _import_path(kind):
    return f"sentence_transformers.{'cross_encoder.modules' if kind == 'LogitScore' else 'models'}.{kind}"


def _random_weights(kind, config):
    if kind == "Dense":
        shape = config["out_features"], config["in_features"]
        weights = {"linear.weight": torch.randn(shape) / 4}
        weights |= {"linear.bias": torch.randn(shape[0])} if config.get("bias", True) else {}
        return weights | ({"residual.weight": torch.randn(shape)} if config.get("use_residual") else {})
    if kind == "LayerNorm":
        return {name: torch.randn(config["dimension"]) for name in ("norm.weight", "norm.bias")}
    return None


def _write_transformer(folder, auto_class, architecture, **config):
    torch.manual_seed(0)
    own = {
        "qwen3": {"head_dim": 8, "num_key_value_heads": 1},
        "gemma3_text": {"head_dim": 8, "num_key_value_heads": 1, "use_bidirectional_attention": True},
        "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": WIDTH},
        "t5": {"d_kv": 8, "d_ff": 32},
    }.get(architecture, {})
    config = transformers.AutoConfig.for_model(architecture, pad_token_id=0, **_SIZES, **own, **config)
    auto_class.from_config(config).save_pretrained(folder)
    _tokenizer(architecture).save_pretrained(folder)


def _tokenizer(architecture):
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    if architecture == "bert":
        return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, model_max_length=MAX_LENGTH)
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A [SEP]", "$A [SEP] $B [SEP]", [("[SEP]", 3)])
    special = {"pad_token": "[PAD]", "eos_token": "[SEP]", "unk_token": "[UNK]"}
    side = "left" if architecture == "qwen3" else "right"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, padding_side=side, **special)
