"""Turns each kind of context scaling into plain frequencies."""

import math
from dataclasses import replace

import numpy as np

from engine.families.config import Config
from engine.weights.formats import Floats
from ktcore.description import Rope

MROPE_GGUF_KEYS = {"rope.mrope_section": "mrope_section"}  # some converters' name for rope.dimension_sections


def build_rope(config: Config, size: int, *, interleaved: bool, divisors: Floats | None = None) -> Rope:
    """`divisors` is how a GGUF file carries llama3 scaling."""
    if size < 2 or size % 2 or (divisors is not None and 2 * len(divisors) != size):
        raise config.complaint(f"a rotary embedding of {size} values does not fit the model")
    theta = config.number("rope_theta", 10000.0)
    if theta <= 1:
        raise config.complaint(f"rope_theta must be more than 1, not {theta}")
    frequencies = np.asarray(1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / size), np.float32)
    if divisors is not None:
        if not (divisors > 0).all():
            raise config.complaint("the tensor rope_freqs must hold positive numbers")
        frequencies /= divisors

    magnitude = 1.0
    match config.text("rope_type", "linear" if config.is_gguf and config.is_set("factor") else "default"):
        case "dynamic":
            config.get("factor")  # it acts only beyond max_position_embeddings, where we never go
        case "default" | "none":
            if config.is_set("legacy_linear_factor"):
                frequencies /= config.number("legacy_linear_factor")
        case "linear":
            frequencies /= config.number("factor")
        case "llama3":
            frequencies = _slow_down(frequencies, config.number("factor"), _llama3_ramp(config, frequencies))
        case "yarn":
            frequencies = _slow_down(frequencies, config.number("factor"), _yarn_ramp(config, size, theta))
            magnitude = _yarn_magnitude(config)
        case other:
            raise config.complaint(f"RoPE scaling of the type {other!r} is not supported")
    if config.is_gguf or config.text("rope_type", "default") == "yarn":  # llama.cpp applies it to any type
        magnitude *= config.number("attn_factor", 1.0)
    return Rope(tuple(frequencies.tolist()), magnitude, interleaved)


def with_mrope(rope: Rope, config: Config) -> Rope:
    """Qwen's interleaved M-RoPE. Pairs go to the time, the row and the column in turn, and those left to the time."""
    if not config.has_tower:
        return rope
    config.choice("mrope_interleaved", True)
    counts = config.whole_numbers("mrope_section")  # a GGUF has a fourth, for an axis that these models do not use
    if len(counts) < 3 or any(counts[3:]):
        raise config.complaint(f"mrope_section (rope.dimension_sections) must have three counts, not {counts!r:.40}")
    axes = (pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(len(rope.frequencies)))
    return replace(rope, axes=tuple(axes))


def yarn_gain(config: Config, strength: float) -> float:
    """How much YaRN sharpens attention to make up for the longer context."""
    is_yarn = config.text("rope_type", "default") == "yarn"
    return 1 + 0.1 * strength * math.log(max(1, config.number("factor"))) if is_yarn else 1.0


def _slow_down(frequencies: Floats, factor: float, ramp: Floats) -> Floats:
    """Divides by `factor` where the ramp is 1, leaves alone where it is 0, and blends between."""
    share = np.clip(ramp, 0, 1)
    return np.asarray(frequencies / factor * share + frequencies * (1 - share), np.float32)


def _llama3_ramp(config: Config, frequencies: Floats) -> Floats:
    turns = frequencies * config.count("original_max_position_embeddings") / (2 * math.pi)
    low, high = config.number("low_freq_factor"), config.number("high_freq_factor")
    return np.asarray((high - turns) / max(high - low, 1e-6), np.float32)


def _yarn_ramp(config: Config, size: int, theta: float) -> Floats:
    context = config.count("original_max_position_embeddings", config.count("max_position_embeddings"))

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(context / (2 * math.pi * times), theta)

    low, high = pair_that_turns(config.number("beta_fast", 32)), pair_that_turns(config.number("beta_slow", 1))
    if config.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    ramp = np.clip((np.arange(size // 2) - low) / max(high - low, 1e-3), 0, 1)
    if config.get("extrapolation_factor") not in (None, 1, -1):  # llama.cpp writes "not set" as -1
        if (extrapolation := config.number("extrapolation_factor")) > 1:
            raise config.complaint(f"YaRN's extrapolation_factor (yarn_ext_factor) is {extrapolation}, which is over 1")
        ramp = 1 - (1 - ramp) * extrapolation
    return np.asarray(ramp, np.float32)


def _yarn_magnitude(config: Config) -> float:
    """`attention_factor` replaces the usual gain. `attn_factor`, vLLM's setting, later multiplies the result."""
    if "attention_factor" in config:
        stated = config.number("attention_factor")
        # The GGUF converter writes both settings to one key. A value that just cancels the gain was an attn_factor.
        cancels_gain = config.is_gguf and math.isclose(stated * yarn_gain(config, 1.0), 1, rel_tol=1e-4)
        return 1.0 if cancels_gain else stated
    if not config.flag("apply_yarn_scaling", True):
        return 1.0
    if config.is_set("mscale_all_dim") and config.is_set("mscale"):
        return yarn_gain(config, config.number("mscale")) / yarn_gain(config, config.number("mscale_all_dim"))
    # A GGUF of DeepSeek records only one of the two, which are equal in every release.
    return 1.0 if config.is_set("yarn_log_multiplier") else yarn_gain(config, 1.0)
