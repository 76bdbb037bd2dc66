"""The modules after the transformer, which turn its output into one vector or one score for each input."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from encoder.text import declarations
from encoder.text.declarations import PoolingMode, Task, read_declaration
from ktcore.errors import UserError
from ktcore.files.naming import CONFIG_FILE
from ktcore.files.text_encoders import MODULE_WEIGHTS_FILE, MODULES_FILE, Module

_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")


class Pooling(nn.Module):
    def __init__(self, settings: declarations.PoolingSettings) -> None:
        super().__init__()
        self._settings = settings

    def forward(self, states: Tensor, lengths: Tensor, prompt_lengths: Tensor) -> Tensor:
        """`states` is [inputs, positions, width], padded on the right."""
        positions = torch.arange(states.shape[1], device=states.device)
        # An empty text may have no token after its prompt. Its last one then stands for it.
        starts = torch.minimum(lengths - 1, prompt_lengths * (not self._settings.include_prompt))
        is_pooled = (positions >= starts[:, None]) & (positions < lengths[:, None])
        return torch.cat([_pool(mode, states, is_pooled[..., None]) for mode in self._settings.pooling_mode], dim=-1)


def _pool(mode: PoolingMode, states: Tensor, is_pooled: Tensor) -> Tensor:
    if mode == "max":
        return states.masked_fill(~is_pooled, -torch.inf).amax(1)
    weights = is_pooled.float()
    if mode == "cls":
        weights = weights * (weights.cumsum(1) == 1)
    elif mode == "lasttoken":
        weights = weights * (weights.cumsum(1) == weights.sum(1, keepdim=True))
    elif mode == "weightedmean":
        weights = weights * torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    total = weights.sum(1)
    pooled = (states.masked_fill(~is_pooled, 0) * weights).sum(1)
    return pooled / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class LogitScore(nn.Module):
    """How much likelier a language model finds "yes" than "no" as the next token, as Qwen3-Reranker is read."""

    def __init__(self, settings: declarations.LogitScoreSettings) -> None:
        super().__init__()
        self._yes, self._no = settings.true_token_id, settings.false_token_id

    def forward(self, logits: Tensor) -> Tensor:
        return (logits[:, -1, self._yes] - (0 if self._no is None else logits[:, -1, self._no]))[:, None]


class Dense(nn.Module):
    def __init__(self, settings: declarations.DenseSettings, source: Path) -> None:
        super().__init__()
        sizes = settings.in_features, settings.out_features
        self.linear = nn.Linear(*sizes, bias=settings.bias)
        self.activation = activation_named(settings.activation_function, source)
        self.residual: nn.Module | None = None
        if settings.use_residual:
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class LayerNorm(nn.Module):
    def __init__(self, settings: declarations.LayerNormSettings) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings.dimension)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.norm(vectors)
        return result


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class Head(nn.Module):
    """From the transformer's output to [inputs, width]. A reranker's width is 1."""

    def __init__(self, folder: Path, modules: Sequence[Module], task: Task) -> None:
        super().__init__()
        layers = [layer for module in modules if (layer := _load_module(folder, module)) is not None]
        _check_order(folder, layers, task)
        self.layers = nn.ModuleList(layers)

    def forward(self, output: Tensor, lengths: Tensor, prompt_lengths: Tensor) -> Tensor:
        for layer in self.layers:
            output = layer(output, lengths, prompt_lengths) if isinstance(layer, Pooling) else layer(output)
        return output


def activation_named(path: str, source: Path) -> nn.Module:
    """The files give an import path. It is only looked up, since importing it would run the code that they name."""
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise UserError(f"{source} names the activation {path}; these of torch.nn are known: {', '.join(_ACTIVATIONS)}")
    activation: nn.Module = getattr(nn, name)()
    return activation


def _load_module(folder: Path, module: Module) -> nn.Module | None:
    file = folder / module.path / CONFIG_FILE
    match module.type:
        case "Pooling":
            return Pooling(read_declaration(declarations.PoolingSettings, file))
        case "LogitScore":
            return LogitScore(read_declaration(declarations.LogitScoreSettings, file))
        case "Dense":
            return _with_weights(Dense(read_declaration(declarations.DenseSettings, file), file), file.parent)
        case "LayerNorm":
            return _with_weights(LayerNorm(read_declaration(declarations.LayerNormSettings, file)), file.parent)
        case "Normalize":
            if module.path.parts:  # it may have no folder, and the config.json at the top is the transformer's
                read_declaration(declarations.VectorSettings, file)
            return Normalize()
        case "Dropout":
            return None
    raise UserError(f"{folder / MODULES_FILE} lists a module that is not supported: {module.type}")


def _with_weights(layer: nn.Module, folder: Path) -> nn.Module:
    try:
        layer.load_state_dict(load_file(folder / MODULE_WEIGHTS_FILE))
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{folder / MODULE_WEIGHTS_FILE} does not fit its {CONFIG_FILE}: {cause}") from error
    return layer


def _check_order(folder: Path, layers: Sequence[nn.Module], task: Task) -> None:
    """One module must first reduce the positions to a vector, unless the transformer's own classifier has."""
    needed = {"feature-extraction": [(0, "Pooling")], "text-generation": [(0, "LogitScore")]}.get(task, [])
    found = [(at, type(layer).__name__) for at, layer in enumerate(layers) if isinstance(layer, Pooling | LogitScore)]
    if found != needed:
        rule = f"one {needed[0][1]} module, straight after it" if needed else "no Pooling or LogitScore module"
        raise UserError(f"{folder / MODULES_FILE} cannot be followed: a transformer for {task} needs {rule}")
