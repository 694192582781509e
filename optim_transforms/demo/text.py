"""The text to train on, as windows of bytes."""

import re
from pydoc_data import topics
from typing import NamedTuple

import numpy as np

from optim_transforms.demo.transformer import CONTEXT

_WINDOW = CONTEXT + 1  # the inputs, and the byte that follows the last
_VALIDATION_SHARE = 10  # one part in this many
_MOST_VALIDATION_WINDOWS = 128
LEAST_BYTES = _VALIDATION_SHARE * _WINDOW
MOST_BYTES = 2**30


class Corpus(NamedTuple):
    """The training bytes, and fixed windows from the end of the text."""

    train: np.ndarray
    validation: np.ndarray


def python_manual() -> bytes:
    """Python's help topics. They repeat whole paragraphs, which would leak into validation."""
    paragraphs: dict[tuple[str, ...], str] = {}
    for paragraph in re.split(r"\n\s*\n", "\n\n".join(topics.topics.values())):
        paragraphs.setdefault(tuple(paragraph.split()), paragraph)
    return "\n\n".join(paragraphs.values()).encode()


def split(text: bytes | bytearray) -> Corpus:
    """Holds out the last tenth of `text`, which has at least `LEAST_BYTES`."""
    data = np.frombuffer(text, np.uint8)
    held_out = len(data) // _VALIDATION_SHARE
    count = min(held_out // _WINDOW, _MOST_VALIDATION_WINDOWS)
    starts = np.linspace(len(data) - held_out, len(data) - _WINDOW, count, dtype=int)
    return Corpus(train=data[:-held_out], validation=_windows(data, starts))


def sample(corpus: Corpus, rng: np.random.Generator, count: int) -> np.ndarray:
    """Random training windows."""
    return _windows(corpus.train, rng.integers(len(corpus.train) - _WINDOW + 1, size=count))


def _windows(data: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return data[starts[:, None] + np.arange(_WINDOW)].astype(np.int32)
