"""Sets a policy gradient in int16 against float32's, beside the same with TF32's and bfloat16's rounding.

Those two are imitated: the operands of each linear layer's three products are rounded, and nothing else is.
"""

import argparse
from functools import partial

import torch
from report import table
from synthetic import make_rows
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import SMALL

from burnish.groups import Batch, Completion, Group
from burnish.model.kernel import int16
from burnish.model.language_model import LanguageModel

SAMPLES, TOKENS = 8, 64
MANTISSA_BITS = {"TF32": 10, "bfloat16": 7}


def rounded(x, bits):
    unit = 1 << (23 - bits)
    return ((x.contiguous().view(torch.int32) + unit // 2) & -unit).view(torch.float32)


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, bits, x):
        weight, x = ctx.operands = rounded(weight, bits), rounded(x, bits)
        ctx.bits = bits
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        (weight, x), grad = ctx.operands, rounded(grad, ctx.bits)
        return grad.flatten(0, -2).T @ x.flatten(0, -2), None, grad @ weight


def imitated(model, bits):
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
        assert layer.bias is None
        layer.forward = partial(RoundedLinear.apply, layer.weight, bits)

    def logps(ids):
        logits = model(ids[:, :-1], logits_to_keep=TOKENS).logits
        return logits.log_softmax(-1).gather(-1, ids[:, -TOKENS:, None])[..., 0]

    return logps


def as_in_training(model):
    policy = LanguageModel(model)
    policy.backbone.admit_stack()

    def logps(ids):
        group = Group(ids[0, :-TOKENS].tolist(), list(map(Completion, ids[:, -TOKENS:].tolist())))
        return policy.logps(Batch([group], ids.device)).view(SAMPLES, TOKENS)

    return logps


def logps_and_gradient(name, ids, precision):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    if precision in MANTISSA_BITS:
        logps_of = imitated(model, MANTISSA_BITS[precision])
    else:
        logps_of = as_in_training(model)
    with int16.multiplying(precision == "int16"):
        logps = logps_of(ids)
        (logps.sum(1) @ torch.linspace(-1, 1, SAMPLES)).backward()
    return logps.detach(), torch.cat([each.grad.flatten() for each in model.parameters()])


def sample(name):
    prompt = AutoTokenizer.from_pretrained(name).apply_chat_template(
        make_rows("chat")[0]["prompt"], add_generation_prompt=True, return_tensors="pt"
    )
    torch.manual_seed(0)
    length = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.generate(**prompt, **length, do_sample=True, top_k=0, num_return_sequences=SAMPLES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    name = parser.parse_args().model
    ids, rows = sample(name), {}
    exact_logps, exact = logps_and_gradient(name, ids, "float32")
    for precision in ("int16", *MANTISSA_BITS):
        logps, gradient = logps_and_gradient(name, ids, precision)
        error = (gradient - exact).square().sum() / exact.square().sum()
        rows[precision] = {
            "a log-probability's mean error": f"{(logps - exact_logps).abs().mean():.1e}",
            "the gradient's error": f"{error.sqrt():.2%}",
        }
    print(table(rows, of="products in"))


if __name__ == "__main__":
    main()
