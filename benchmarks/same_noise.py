"""Has TRL sample with the random numbers that burnish uses for the same seed.

The probabilities stay TRL's own, and so does everything after them. Two trainers that do the same thing then
draw the same tokens until rounding turns a race, and luck no longer hides a difference between them.
"""

from unittest.mock import patch

import numpy as np
import torch
from transformers import TrainerCallback

from burnish.rollout.sampler import BLOCK
from burnish.runtime.sampling import TRAINING_NOISE


class SameNoise(TrainerCallback):
    def __init__(self, settings):
        self.settings, self.noise = settings, []
        self.patch = patch("torch.multinomial", self.draw)

    def on_train_begin(self, *_, **__):
        self.patch.start()

    def on_train_end(self, *_, **__):
        self.patch.stop()

    def on_step_begin(self, args, state, *_, **__):
        seed, prompts, samples = (self.settings[key] for key in ("seed", "batch_size", "group_size"))
        self.noise = [
            np.random.default_rng([seed, TRAINING_NOISE, state.global_step * prompts + prompt, sample])
            for prompt in range(prompts)
            for sample in range(samples)
        ]

    def draw(self, probabilities, num_samples):
        tokens = []
        for row, noise in zip(probabilities.double().numpy(), self.noise, strict=True):
            blocks = np.pad(row, (0, -len(row) % BLOCK)).reshape(-1, BLOCK)
            block = np.argmax(blocks.sum(1) / noise.standard_exponential(len(blocks)))
            tokens.append([block * BLOCK + np.argmax(blocks[block] / noise.standard_exponential(BLOCK))])
        return torch.tensor(tokens)
