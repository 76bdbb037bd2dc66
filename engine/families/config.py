"""A model's settings under Hugging Face's names, whether they come from config.json or from GGUF metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from engine.families.rope_settings import ROPE_SECTIONS, gather_rope_settings
from ktcore.errors import UserError
from ktcore.files.checkpoint import Checkpoint

# After the architecture's prefix.
_GGUF_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "nextn_predict_layers": "prediction_layers_in_block_count",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.scale": "attention_multiplier",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "attention.temperature_length": "llama_4_scaling_period",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attention.indexer.types": "indexer_types",
    "attention.compress_ratios": "compress_ratios",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
    "swiglu_clamp_exp": "swiglu_clamp_exp",
    "swiglu_clamp_shexp": "swiglu_clamp_shexp",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_gating_func": "expert_gating_func",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "rope.dimension_count": "qk_rope_head_dim",
    "rope.dimension_sections": "mrope_section",
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "legacy_linear_factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.attn_factor": "attn_factor",
    "rope.scaling.yarn_ext_factor": "extrapolation_factor",
    "rope.scaling.yarn_log_multiplier": "yarn_log_multiplier",
}
_SYNONYMS = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "rotary_dim": "qk_rope_head_dim",
}
_LARGEST_COUNT = 2**31 - 1
_LARGEST_NUMBER = 1e18  # a product or quotient of two such numbers still fits a float32
_SMALLEST_EPSILON = 1e-36  # its reciprocal still fits a float32


@dataclass(frozen=True)
class Config:
    """Flat: the RoPE settings stand beside the others. A null is the same as an absent value.

    It notes each key that is asked for, and its copies share the notes. A family must therefore ask only for what
    it honours, and must not go to `values` for that.
    """

    source: str  # the file to name in a complaint
    architecture: str
    is_gguf: bool
    values: Mapping[str, Any]
    stated: Mapping[str, Any] = field(default_factory=dict)  # by the file's names: all GGUF keys, or RoPE's settings
    asked: set[str] = field(default_factory=set, compare=False)
    spellings: Mapping[str, str] = field(default_factory=dict)  # from the file's names to ours, beyond the common ones
    has_tower: bool = False  # the model is served with its vision tower, so the settings for images count

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        """For a value that is no single number, flag or text. The caller checks it."""
        self.asked.add(key)
        return self.values.get(key)

    def unread(self) -> dict[str, Any]:
        """What the file states, and nobody has asked for."""
        stated = dict(self.stated)
        for name, value in self.stated.items():
            if isinstance(value, dict) and self._key(name) in self.asked:
                stated |= {f"{name}.{key}": each for key, each in value.items() if each is not None}
        return {name: value for name, value in stated.items() if self._key(name) not in self.asked}

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not 0 < value <= _LARGEST_COUNT:
            raise self.complaint(f"{self._name(key)} must be a positive whole number, not {value!r:.40}")
        return value

    def number(self, key: str, default: float | None = None, *, least: float = 1 / _LARGEST_NUMBER) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not least <= value <= _LARGEST_NUMBER:
            raise self.complaint(f"{self._name(key)} must be a positive number of a usable size, not {value!r:.40}")
        return float(value)

    def norm_epsilon(self) -> float:
        """It is only ever added, so it may be smaller than other numbers. DeepSeek-V4-Flash-Vision's is 1e-20."""
        return self.number("rms_norm_eps", least=_SMALLEST_EPSILON)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.complaint(f"{self._name(key)} must be true or false, not {value!r:.40}")
        return bool(value)

    def text(self, key: str, default: str) -> str:
        return str(self._get(key, default))

    def choice(self, key: str, *usable: Any) -> Any:
        """The value, which must be one of those that we can compute. The first of them is the default."""
        value = self.get(key)
        if value is not None and value not in usable:
            raise self.complaint(f"{self._name(key)} is {value!r:.40}, which is not supported for {self.architecture}")
        return usable[0] if value is None else value

    def whole_numbers(self, key: str) -> list[int]:
        value = self._get(key, None)
        if not isinstance(value, list) or not all(type(each) is int and each >= 0 for each in value):
            raise self.complaint(f"{self._name(key)} must be a list of whole numbers, not {value!r:.40}")
        return value

    def section(self, key: str) -> dict[str, Any]:
        """A nested object, which is empty if the file has none."""
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.complaint(f"{self._name(key)} must be an object or null, not {value!r:.40}")
        return value

    def is_set(self, key: str) -> bool:
        """For settings that files turn off with a zero."""
        return bool(self.get(key))

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        missing = {key: value for key, value in defaults.items() if self.values.get(key) is None}
        return self.with_values(missing)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values={**self.values, **values})

    def with_section(self, key: str) -> "Config":
        """With the settings of a nested object, such as the RoPE of one kind of layer, in place of the others."""
        section = self.section(key)
        if "type" in section:  # the older name
            self.asked.add("type")
            section = {"rope_type": section["type"]} | section
        return self.with_values(section)

    def with_spellings(self, spellings: Mapping[str, str]) -> "Config":
        """Takes in a family's own keys. In a config.json, a dot leads into a nested object."""
        found = {}
        for theirs, ours in spellings.items():
            outer, _, inner = theirs.partition(".")
            if self.is_gguf:
                value = self.stated.get(f"{self.architecture}.{theirs}")
            else:
                value = self.section(outer).get(inner) if inner else self.values.get(theirs)
            if value is not None:
                found[ours] = value
        return replace(self.with_values(found), spellings=spellings)

    def of_layer(self, index: int, *keys: str) -> "Config":
        """With one layer's value for each of these keys that has a list. An MTP layer may be beyond the list."""
        own = {}
        for key in keys:
            if isinstance(values := self.values.get(key), list):
                if len(values) < count_layers(self):
                    raise self.complaint(f"{self._name(key)} must have a value for each layer, and has {len(values)}")
                own[key] = values[index] if index < len(values) else None
        return self.with_values(own)

    def complaint(self, cause: str) -> UserError:
        return UserError(f"{self.source}: {cause}")

    def _get(self, key: str, default: object) -> Any:
        if key not in self and default is None:
            raise self.complaint(f"{self._name(key)} is missing")
        return self.values[key] if key in self else default

    def _key(self, name: str) -> str | None:
        if self.is_gguf:
            return {**_GGUF_KEYS, **self.spellings}.get(name.removeprefix(f"{self.architecture}."))
        key = name.rpartition(".")[2]
        return self.spellings.get(name) or _SYNONYMS.get(key, key)

    def _name(self, key: str) -> str:
        keys, prefix = (_GGUF_KEYS, f"{self.architecture}.") if self.is_gguf else ({}, "")
        return {ours: prefix + theirs for theirs, ours in {**keys, **self.spellings}.items()}.get(key, key)


def count_layers(config: Config) -> int:
    """Without the MTP layers, which a GGUF counts in."""
    key = "prediction_layers_in_block_count"
    return config.count("num_hidden_layers") - (config.count(key) if config.is_set(key) else 0)


def gguf_config(checkpoint: Checkpoint) -> Config:
    architecture = str(checkpoint.metadata.get("general.architecture"))
    values = {ours: checkpoint.metadata.get(f"{architecture}.{theirs}") for theirs, ours in _GGUF_KEYS.items()}
    return Config(str(checkpoint.files.gguf_shards[0]), architecture, True, values, checkpoint.metadata)


def folder_config(checkpoint: Checkpoint) -> Config:
    source, values = f"{checkpoint.files.folder}/config.json", dict(checkpoint.config)
    if is_params := "model_type" not in values and "dim" in values:
        source = f"{checkpoint.files.folder}/params.json"
    text_config = values.get("text_config")
    if isinstance(text_config, dict):
        values |= {key: value for key, value in text_config.items() if value is not None or key not in values}
    elif text_config is not None:
        raise UserError(f"{source}: text_config must be an object or null, not {text_config!r:.40}")
    rope = gather_rope_settings(values, source)
    values |= {path.rpartition(".")[2]: value for path, value in rope.items()}
    for section in ROPE_SECTIONS:  # one that text_config overrides is left unread, and so gets a warning
        if checkpoint.config.get(section) not in (None, values.get(section)):
            rope[f"{section} outside text_config"] = checkpoint.config[section]
    if "tie_word_embeddings" in checkpoint.config:  # a multimodal model decides this, and not its text part
        values["tie_word_embeddings"] = checkpoint.config["tie_word_embeddings"]
    values |= {ours: values[theirs] for theirs, ours in _SYNONYMS.items() if values.get(theirs) is not None}
    # Mistral's own format names no architecture.
    model_type = ("mistral_large_3" if "moe" in values else "mistral_params") if is_params else None
    return Config(source, str(checkpoint.config.get("model_type", model_type)), False, values, rope)
