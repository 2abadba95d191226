"""A model of any size on fake CPU tensors, which have shapes and no values, and take the GPU's path."""

import contextlib
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM

from burnish.model import adapters, chunked, frozen, tree
from burnish.model.backbone import Backbone
from burnish.model.kernel import cpu, pieces
from burnish.model.language_model import LanguageModel


@contextlib.contextmanager
def as_on_a_gpu(with_pieces=True):
    """No self-check can run without values, so all are taken as passed."""
    with (
        patch.object(cpu, "lanes", 0),
        patch.multiple(chunked, CPU_CHUNK_LOGITS=chunked.DEVICE_CHUNK_LOGITS, CPU_PIECE_TOKENS=2**30),
        patch.multiple(pieces, DEVICE_TYPES={"cpu"}, passes=lambda *_: with_pieces),
        patch.object(
            tree.Block, "visible", lambda each, _: torch.empty(each.size, len(each.keys), dtype=bool)
        ),
    ):
        yield


def fake_model(config, rank, dtype=torch.bfloat16):
    """The model as a run holds it, and the mode within which it works."""
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config)
        if rank:
            adapters.add_adapter(module, rank, 32, [], base="", end_ids=())
    frozen.narrow(module, dtype)
    with (
        patch.object(LanguageModel, "_head_is_separable", return_value=True),
        patch.object(Backbone, "_self_check", return_value=None),
    ):
        model = LanguageModel(module, dtype)
    model.backbone.device, mode, fakes = torch.device("cpu"), FakeTensorMode(allow_non_fake_inputs=True), {}
    # Only a CPU gives the embeddings a sparse gradient.
    module.get_input_embeddings().__class__ = nn.Embedding
    with mode:
        for layer in module.modules():
            for name, each in layer.named_parameters(recurse=False):
                fake = nn.Parameter(torch.empty(each.shape, dtype=each.dtype), each.requires_grad)
                setattr(layer, name, fakes.setdefault(each, fake))
            for name, each in layer.named_buffers(recurse=False):
                setattr(layer, name, torch.empty(each.shape, dtype=each.dtype))
        for each in module.parameters():
            each.grad = torch.empty_like(each) if each.requires_grad else None
    return model, mode
