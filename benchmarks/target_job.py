"""The job that the GPU path is designed for: GRPO on a model shaped like Qwen3-4B, with long answers."""

import contextlib
import math
import tempfile
from unittest.mock import patch

import numpy as np
from transformers import Qwen3Config

from burnish.model.size import Size
from burnish.rollout import Engine
from burnish.rollout.draft import Draft
from burnish.runtime.memory import GB, Footprint

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
PROMPTS, GROUP_SIZE, PROMPT_TOKENS, MEDIAN, CAP = 32, 8, 200, 2000, 4096
RANK, MICRO_BATCH = 16, 8192
DEVICE_GB = 85.5
"""What an H100 "of 80 GB" has."""


def config(**changes):
    return Qwen3Config(**SHAPE | changes, tie_word_embeddings=True, max_position_embeddings=40960)


@contextlib.contextmanager
def forced_lengths(median):
    """A random model never ends an answer, so each one is cut at a log-normal length."""
    real = Draft.__init__

    def cut(draft, request, sample, cap, ending):
        length = np.random.default_rng([*request.seed, sample, 1]).lognormal(math.log(median), 0.5)
        real(draft, request, sample, min(cap, math.ceil(length)), ending)

    with patch.object(Draft, "__init__", cut):
        yield


def engine_for(model, cache_bytes):
    """No token ends a completion."""
    limits = {"context": 40960, "cache_bytes": int(cache_bytes), "token_budget": MICRO_BATCH}
    return Engine(model, end_ids=frozenset(), decode=str, **limits)


def plan(config, rank, **more):
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        size = Size.of(folder, trust_remote_code=False)
    return Footprint([size], [], [], rank, 1, on_cpu=False, number_bytes=2, total=DEVICE_GB * GB, **more)
