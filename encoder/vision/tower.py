"""A loaded tower, as the daemon uses it: from an image's bytes to its place in a prompt, and to its rows."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from encoder.vision.family import Family
from encoder.vision.images import decode_image, pad_to_ratio
from ktcore.encoder_messages import ImageRun
from ktcore.errors import UserError
from ktcore.vocabulary.vocabulary import Vocabulary


class Tower:
    """Keeps nothing from one image to the next, and encodes each alone, so its rows never depend on another's."""

    def __init__(self, family: Family, vocabulary: Vocabulary, identity: bytes) -> None:
        self.identity = identity
        self._family, self._vocabulary = family, vocabulary
        text = family.files.family.placeholder
        self._placeholder, *more = self._tokenize(text)
        if more:
            raise UserError(f"the model's vocabulary lacks {text}, which stands for an image")

    def describe(self, image: bytes) -> tuple[list[int], list[ImageRun]]:
        picture = self._decode(image)
        expansion = self._family.expand(picture.height, picture.width)
        tokens: list[int] = []
        runs: list[ImageRun] = []
        for token in self._tokenize(expansion.text):
            if token != self._placeholder:
                tokens.append(token)
                continue
            rows, columns = grid = expansion.grids[len(runs)]
            runs.append(ImageRun(len(tokens), rows * columns, sum(run.length for run in runs), grid))
            tokens += [token] * (rows * columns)
        return tokens, runs

    def encode(self, image: bytes) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = self._family(self._decode(image)).cpu().numpy()
        return rows

    def _tokenize(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)[len(self._vocabulary.raw_prompt_start) :]

    def _decode(self, image: bytes) -> Image.Image:
        picture, max_ratio = decode_image(image), self._family.max_aspect_ratio
        return pad_to_ratio(picture, max_ratio) if max_ratio else picture
