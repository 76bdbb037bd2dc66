"""Gathers the RoPE settings of a config.json, which may stand at its top level and in two sections."""

import re
from collections.abc import Mapping
from typing import Any

from ktcore.errors import UserError

_ABOUT_ROPE = re.compile(r"(?:^|_)(?:rope|rotary|nope|yarn)(?:_|$)|^llama_4_scaling$")
ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "llama_4_scaling_beta")


def gather_rope_settings(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """By their paths, such as `rope_scaling.factor`. Of two paths that end alike, the later one holds.

    As in transformers, `rope_scaling` replaces the scaling in `rope_parameters`. transformers then forgets the base
    frequency too, which nobody who adds a model card's YaRN lines to a config means, so we keep it.
    """
    parameters, scaling = (_section(config, name, source) for name in ROPE_SECTIONS)
    if scaling:
        parameters = {key: value for key, value in parameters.items() if key in _NOT_SCALING}
    loose = {key: value for key, value in config.items() if _ABOUT_ROPE.search(key) and key not in ROPE_SECTIONS}
    loose.pop("qk_nope_head_dim", None)  # a tensor's size, and no setting of RoPE
    stated = loose | {f"rope_parameters.{key}": value for key, value in parameters.items()}
    stated |= {f"rope_scaling.{key}": value for key, value in scaling.items()}
    # transformers lets this one key at the top level beat the sections.
    stated["original_max_position_embeddings"] = config.get("original_max_position_embeddings")
    return {path: value for path, value in stated.items() if value is not None}


def _section(config: Mapping[str, Any], name: str, source: str) -> dict[str, Any]:
    section = config.get(name)
    if section is None:
        return {}
    if not isinstance(section, dict):
        raise UserError(f"{source}: {name} must be an object or null, not {section!r:.40}")
    first, *others = section.values() or [None]
    if isinstance(first, dict) and all(other == first for other in others):  # the same for each of the `layer_types`
        section = first
    settings = {key: value for key, value in section.items() if key != "type"}
    kinds = [section[key] for key in ("rope_type", "type") if section.get(key) not in (None, "default")]
    if kinds and kinds[0] != kinds[-1]:
        raise UserError(f"{source}: {name} has the rope_type {kinds[0]!r:.40}, but the type {kinds[-1]!r:.40}")
    return settings | {"rope_type": kinds[0]} if kinds else settings
