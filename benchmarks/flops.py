"""The arithmetic that a step cannot do without, and how fast this machine multiplies matrices."""

import timeit
from dataclasses import dataclass
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from burnish.model.kernel import matmul

# On some CPUs the kernel leaves tall products to torch, so it gets a flatter one as well.
PEAK_SHAPES = [(1536, 1536, 1536), (96, 1536, 4608)]


@dataclass(frozen=True)
class Cost:
    """A dense model's forward FLOPs, at two for each multiply-add."""

    layers: int
    """For a token, in the linear layers below the head."""
    head: int
    """For a scored token."""
    attention: int
    """For a token and one of the keys that it sees."""

    @classmethod
    def of(cls, name):
        config = AutoConfig.from_pretrained(name)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        matrices = [p for key, p in model.base_model.named_parameters() if p.ndim == 2 and "embed" not in key]
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return cls(
            layers=2 * sum(matrix.numel() for matrix in matrices),
            head=2 * model.get_output_embeddings().weight.numel(),
            attention=4 * config.num_hidden_layers * config.num_attention_heads * width,
        )

    def forward(self, groups):
        """One pass over (prompt ids, completion lengths) groups: its FLOPs with weights, and in attention."""
        prefixes = {tuple(prompt[:end]) for prompt, _ in groups for end in range(1, len(prompt) + 1)}
        # A completion's last token is never an input, and its first is predicted by the prompt's last.
        inputs = [len(prompt) + n for prompt, lengths in groups for each in lengths for n in range(1, each)]
        scored = len({tuple(prompt) for prompt, _ in groups}) + len(inputs)
        keys_seen = [*map(len, prefixes), *inputs]
        return self.layers * len(keys_seen) + self.head * scored, self.attention * sum(keys_seen)


def training_flops(groups, policy, *, frozen=False, sampled=False):
    """Of the matrix products in the forward and backward passes over the groups that were not skipped.

    The backward pass costs twice the forward pass, or as much if LoRA has the weights `frozen`. Where the
    groups were `sampled`, the forward products with weights count for nothing, as they could all be replayed.

    In any pass, a prefix that prompts share counts once, a prompt counts once for its whole group, the head
    counts only where a token is predicted, and attention counts only the keys that the causal mask shows.
    Tokens with which a group's completions start alike count for each of them, though they are shared.
    Adapters, padding, recomputation and element-wise work count for nothing, though their time does.
    """
    weights, attention = policy.forward(groups)
    return (3 - frozen - sampled) * weights + 3 * attention


def forward_flops(groups, models):
    """Of one pass over all the groups by each of these: the sampler, a reference, a teacher."""
    return sum(sum(model.forward(groups)) for model in models)


def matmul_peak(device, dtype):
    """The best FLOP/s that torch or burnish's kernel reaches on a large product."""

    def finished(multiply, x, weight):
        multiply(x, weight.T)
        torch.get_device_module(device).synchronize()

    rates = []
    for rows, depth, columns in PEAK_SHAPES if device == "cpu" else [(8192, 8192, 8192)]:
        x, weight = (torch.randn(each, depth, device=device, dtype=dtype) for each in (rows, columns))
        for multiply in (torch.mm, matmul):
            seconds = min(timeit.repeat(partial(finished, multiply, x, weight), number=1, repeat=5))
            rates.append(2 * rows * depth * columns / seconds)
    return max(rates)
