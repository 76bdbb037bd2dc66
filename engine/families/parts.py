"""What a family is, and the parts that most of them are built from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from engine.families.config import Config, count_layers
from engine.families.rope import build_rope
from engine.weights.tensor import Tensor
from ktcore.description import (
    Clamp,
    Dense,
    Experts,
    FeedForward,
    GroupedQueryAttention,
    HyperConnections,
    Layer,
    ModelDescription,
    Rope,
    RoutingRule,
)
from ktcore.files.checkpoint import Checkpoint

_MAX_STREAMS = 16  # as in the CPU kernels


@dataclass(frozen=True)
class LayerSource:
    """What is known of one layer. GGUF metadata leaves optional parts unsaid, so the tensors tell those."""

    config: Config
    tensors: dict[str, Tensor]  # the whole model's; a family may rearrange its layer's
    index: int

    @property
    def is_mtp(self) -> bool:
        return self.index >= count_layers(self.config)

    def __contains__(self, name: str) -> bool:
        return self._full(name) in self.tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise self.config.complaint(f"the model has no tensor for {self._full(name)}")
        return self.tensors[self._full(name)]

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        self.tensors[self._full(name)] = tensor

    def pop(self, name: str) -> Tensor:
        tensor = self[name]
        del self.tensors[self._full(name)]
        return tensor

    def discard(self, *names: str) -> None:
        for name in names:
            self.tensors.pop(self._full(name), None)

    def regroup(self, name: str, rows: int) -> None:
        """Makes a small tensor, whatever its shape, one matrix of this many rows."""
        self[name] = regrouped(self[name], rows, self.config, self._full(name))

    def own(self, *keys: str) -> Config:
        """The settings, with this layer's value for each of these keys that has one for every layer."""
        return self.config.of_layer(self.index, *keys)

    def is_expected(self, name: str) -> bool:
        """An optional part is in all the layers that can have it or in none. So a file that lost one is refused."""
        return any(other.endswith(f".{name}") for other in self.tensors)

    def pop_split(self, name: str, parts: int) -> Tensor:
        """One matrix, as a stack of its consecutive parts."""
        tensor = self.pop(name)
        if tensor.count > 1 or tensor.rows % parts:
            raise self.config.complaint(f"{self._full(name)} has the shape {tensor.shape}, not {parts} equal parts")
        return tensor.split_rows(parts)

    def unfuse(self, name: str, parts: Mapping[str, int], repeats: int = 1) -> None:
        """Replaces a tensor, and its bias, with its parts. Its rows are so many of each part in turn, repeatedly."""
        weight, period = self.pop(name), sum(parts.values())
        bias = self.pop(f"{name}.bias").transpose() if f"{name}.bias" in self else None
        if weight.rows != repeats * period or (bias and bias.rows != weight.rows):
            raise self.config.complaint(f"the tensor {self._full(name)} does not have {repeats * period} outputs")
        for part, (start, stop) in zip(parts, pairwise(accumulate(parts.values(), initial=0)), strict=True):
            self[part] = weight.take_periodic_rows(period, start, stop)
            if bias:
                self[f"{part}.bias"] = bias.take_periodic_rows(period, start, stop).transpose()

    def _full(self, name: str) -> str:
        return f"blk.{self.index}.{name}"


def regrouped(tensor: Tensor, rows: int, config: Config, name: str) -> Tensor:
    if tensor.size % rows or tensor.block_size > 1:
        raise config.complaint(f"{name}, {tensor.format} of the shape {tensor.shape}, has no {rows} equal parts")
    whole = tensor.join_rows()
    return replace(whole, rows=rows, columns=tensor.size // rows, read=lambda _: whole.read(0).reshape(rows, -1))


@dataclass(frozen=True)
class ModuleNames:
    """What Hugging Face calls the model's modules. KTransformers' rule files match on these."""

    class_prefix: str
    expert_block_class: str = ""
    router_class: str = "Linear"
    expert_block: str = "mlp"
    router: str = "gate"
    shared_expert: str = "shared_experts"
    attention: str = "self_attn"
    dense: str = "mlp"
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"
    fused_projections: Mapping[str, str] = field(default_factory=dict)  # of a delta net, by our tensors' names


def _unchanged(description: ModelDescription, config: Config) -> ModelDescription:
    return description


def _as_stated(config: Config, checkpoint: Checkpoint) -> Config:
    return config


def _as_named(tensors: dict[str, Tensor], config: Config) -> None:
    pass


def _no_deepstack(config: Config) -> int:
    return 0


@dataclass(frozen=True)
class Family:
    gguf_architecture: str
    model_types: tuple[str, ...]
    modules: ModuleNames
    describe_layer: Callable[[LayerSource], Layer]
    tensor_names: Mapping[str, str] = field(default_factory=dict)  # within a layer, beyond those in names.py
    finish: Callable[[ModelDescription, Config], ModelDescription] = _unchanged
    defaults: Mapping[str, object] = field(default_factory=dict)  # for settings that a file leaves out
    zero_centred_norms: tuple[str, ...] = ()  # safetensors hold these weights less one
    # The family's own keys, by the file's names and then by ours. See `Config.with_spellings`.
    gguf_keys: Mapping[str, str] = field(default_factory=dict)
    folder_keys: Mapping[str, str] = field(default_factory=dict)
    settle: Callable[[Config, Checkpoint], Config] = _as_stated  # adds the settings that only the tensors tell
    arrange: Callable[[dict[str, Tensor], Config], None] = _as_named  # what must change before layers are described
    activations: tuple[str, ...] = ("silu", "swish")  # what hidden_act may say
    count_deepstack_layers: Callable[[Config], int] = _no_deepstack  # called only when there is a vision tower


def head_size(config: Config) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def rotated_size(config: Config) -> int:
    return config.count("qk_rope_head_dim", int(head_size(config) * config.number("partial_rotary_factor", 1.0)))


def grouped_query_attention(
    layer: LayerSource, *, interleaved: bool = False, rope: Rope | None = None
) -> GroupedQueryAttention:
    config, size = layer.config, head_size(layer.config)
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    rope_size = rope.size if rope else rotated_size(config)
    if "attn_qkv" in layer:
        layer.unfuse("attn_qkv", {"attn_q": heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * size})
    if heads % kv_heads or rope_size > size or layer["attn_q"].rows != heads * size:
        raise config.complaint(f"{heads} query and {kv_heads} key heads of {size} values do not fit the tensors")
    divisors = layer.tensors["rope_freqs"].vector() if "rope_freqs" in layer.tensors else None
    return GroupedQueryAttention(
        heads,
        kv_heads,
        size,
        scale=size**-0.5,
        rope=rope or build_rope(config, rope_size, interleaved=interleaved, divisors=divisors),
        has_qkv_bias=layer.is_expected("attn_q.bias"),
        has_output_bias=layer.is_expected("attn_output.bias"),
        has_qk_norm=layer.is_expected("attn_q_norm"),
    )


def dense(layer: LayerSource) -> Dense:
    return Dense(layer["ffn_up"].rows)


def dense_or_experts(layer: LayerSource, rule: Callable[[LayerSource], RoutingRule]) -> FeedForward:
    return routed_experts(layer, rule(layer)) if "ffn_gate_inp" in layer else dense(layer)


def routed_experts(layer: LayerSource, routing: RoutingRule) -> Experts:
    count = layer.config.count("num_experts")
    group_size, remainder = divmod(count, routing.groups)
    are_groups_whole = remainder == 0 and routing.group_voters <= group_size and routing.active_groups <= routing.groups
    if not are_groups_whole or routing.active > routing.active_groups * group_size:
        raise layer.config.complaint(f"{routing.active} of {count} experts in {routing.groups} groups cannot be chosen")
    shared = Dense(layer["ffn_up_shexp"].rows) if layer.is_expected("ffn_up_shexp") else None
    return Experts(count, layer["ffn_up_exps"].rows, routing, shared, layer.is_expected("ffn_gate_inp_shexp"))


def clamped(network: FeedForward, routed: Clamp | None, unrouted: Clamp | None) -> FeedForward:
    """`unrouted` is for a dense network or a shared expert."""
    if isinstance(network, Dense):
        return replace(network, clamp=unrouted)
    return replace(network, clamp=routed, shared=network.shared and replace(network.shared, clamp=unrouted))


def with_swiglu_limit(layer: LayerSource, network: FeedForward) -> FeedForward:
    """SwiGLU with its gate and up clamped. A GGUF has a limit for each layer, where zero stands for none."""
    keys = "swiglu_clamp_exp", "swiglu_clamp_shexp"
    config = layer.own(*keys)
    config = config.with_defaults(dict.fromkeys(keys, config.get(keys[0] if config.is_gguf else "swiglu_limit")))
    return clamped(network, *(Clamp(config.number(key), 1.0, 0.0) if config.is_set(key) else None for key in keys))


def count_streams(config: Config) -> int:
    if (streams := config.count("hc_mult", 4)) > _MAX_STREAMS:
        raise config.complaint(f"hyper-connections are limited to {_MAX_STREAMS} streams, and the model has {streams}")
    return streams


def hyper_connections(config: Config, *, has_learned_head: bool) -> HyperConnections:
    streams, iterations = count_streams(config), config.count("hc_sinkhorn_iters", 20)
    return HyperConnections(streams, iterations, config.number("hc_eps", 1e-6), has_learned_head)


def require_indexer(layer: LayerSource, name: str = "indexer_q") -> None:
    """Some early GGUFs were converted without the indexer, to run with dense attention. That is another model."""
    if name not in layer:
        raise layer.config.complaint(
            f"layer {layer.index} has sparse attention, but the model has no tensor for its indexer; "
            "use weights that were converted with it"
        )


def index_budget(config: Config, span: int = 1) -> int:
    """How many picks of `span` tokens each make up an indexer's budget of tokens."""
    budget = config.count("index_topk")
    if budget % span:
        raise config.complaint(f"the indexer's budget of {budget} tokens is no whole number of blocks of {span}")
    return at_most_context(config, budget // span)


def at_most_context(config: Config, picks: int) -> int:
    """Lists of picks take memory by their length, and no token has more to pick from than the context."""
    return min(picks, config.count("max_position_embeddings"))


def normalised_softmax(layer: LayerSource) -> RoutingRule:
    return RoutingRule(layer.config.count("num_experts_per_tok"), normalise=True)
