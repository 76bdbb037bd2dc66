"""All that the gateway knows about the model. It loads no weights."""

import functools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gateway.chat.formats import THINK_TAGS
from gateway.chat.prompt.built_in import built_in_template
from gateway.chat.prompt.control_patterns import ControlPatterns
from gateway.chat.prompt.template import RESERVED_OPTIONS, ChatTemplate
from gateway.chat.syntax import CallSyntax
from gateway.generation.defaults import Defaults, choose_defaults
from ktcore.errors import UserError
from ktcore.files.gguf_header import read_gguf_header
from ktcore.files.identity import model_id, weight_files
from ktcore.files.locate import ModelFiles, locate_model
from ktcore.files.vision import find_vision, text_only_notice
from ktcore.files.vision_families import VisionFamily
from ktcore.settings import Settings
from ktcore.vocabulary.from_folder import read_config
from ktcore.vocabulary.load import load_chat_template, load_vocabulary
from ktcore.vocabulary.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    name: str
    vocabulary: Vocabulary
    chat_template: ChatTemplate
    defaults: Defaults
    id: str  # of the weights, to compare with the engine's
    weight_bytes: int = 0
    architecture: str = ""
    vision: VisionFamily | None = None

    @property
    def reads_images(self) -> bool:
        """By its files. Whether kt-encoder could load the tower is for `ModelEntry.reads_images` to say."""
        return self.vision is not None

    @property
    def placeholder(self) -> int:
        """The token that stands for an image, until the image's layout replaces it."""
        assert self.vision is not None
        return self.vocabulary.added_tokens[self.vision.placeholder]

    @property
    def can_think(self) -> bool:
        return self.chat_template.can_think

    @functools.cached_property
    def syntax(self) -> CallSyntax:
        return CallSyntax(self.chat_template.calls, self.vocabulary.control_tokens)

    @functools.cached_property
    def control_patterns(self) -> ControlPatterns:
        return ControlPatterns(self.vocabulary.control_tokens)


def load_model(settings: Settings) -> ServedModel:
    files = locate_model(settings, mtp=False)
    first_shard = files.gguf_shards[0] if files.gguf_shards else None
    metadata = read_gguf_header(first_shard).metadata if first_shard else {}
    generation_config = read_config(files.folder / "generation_config.json") if files.folder else {}
    vocabulary = load_vocabulary(first_shard, metadata, files.folder)
    config = read_config(files.folder / "config.json") if files.folder else {}
    architecture = str(metadata.get("general.architecture") or config.get("model_type") or "")

    def models_own() -> str | None:
        origin = f"{files.name} {first_shard or files.folder}"
        return load_chat_template(metadata, files.folder) or built_in_template(architecture, origin)

    if vision := _vision_family(files, vocabulary):
        vocabulary.flag_as_control(name for name in vocabulary.added_tokens if name in vision.marker and name.strip())
    chat_template = _chat_template(settings, vocabulary, models_own, vision)
    try:
        vocabulary.for_grammars()  # building it holds the GIL, which would stall every stream later
    except ValueError as error:
        logger.warning("schemas and tool_choice cannot be enforced with this tokenizer: %s", error)
    defaults = choose_defaults(settings, metadata, generation_config)
    weight_bytes = sum(path.stat().st_size for path in weight_files(files))
    model = ServedModel(
        files.name, vocabulary, chat_template, defaults, model_id(files), weight_bytes, architecture, vision
    )
    _ = model.control_patterns, vocabulary.plain_encoder  # building these holds the GIL too
    return model


def _vision_family(files: ModelFiles, vocabulary: Vocabulary) -> VisionFamily | None:
    try:
        vision = find_vision(files)
    except UserError as error:  # such as an mmproj file that is cut short; the engine does without it too
        logger.warning("serving text only: %s", error)
        return None
    if vision is None:
        if notice := text_only_notice(files):
            logger.warning("%s", notice)
        return None
    if vision.family.placeholder not in vocabulary.added_tokens:
        logger.warning("serving text only: the tokenizer lacks the image token %s", vision.family.placeholder)
        return None
    return vision.family


def _chat_template(
    settings: Settings, vocabulary: Vocabulary, models_own: Callable[[], str | None], vision: VisionFamily | None
) -> ChatTemplate:
    path, options = settings.chat_template_file, json.loads(settings.chat_template_kwargs or "{}")
    if reserved := sorted(RESERVED_OPTIONS & options.keys()):
        raise UserError(f"--chat-template-kwargs: {reserved[0]} is not an option of the template")
    if settings.force_think and settings.reasoning == "off":
        raise UserError("--force-think contradicts --reasoning off")
    template = ChatTemplate(
        _read_template(path) if path else models_own(),
        bos_token=vocabulary.special_text(vocabulary.bos),
        eos_token=vocabulary.special_text(vocabulary.eos),
        has_thought_tokens={THINK_TAGS.opening, THINK_TAGS.closing} <= vocabulary.added_tokens.keys(),
        force_think=settings.force_think,
        default_options=options,
        default_thinking={"on": True, "off": False}.get(settings.reasoning),
        vision=vision,
    )
    if path and template.defect:
        raise UserError(f"--chat-template-file {path}: {template.defect}")
    return template


def _read_template(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"--chat-template-file {path} cannot be read as UTF-8 text: {error}") from error
    if not source.strip():
        raise UserError(f"--chat-template-file {path} is empty")
    return source
