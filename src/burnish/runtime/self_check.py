"""Checks whole models on their device, in the run's dtype: states, gradients and decoding.

Each piece of the GPU path has a check of its own. This one finds what goes wrong only in a model, and what
torch itself gets wrong on a device.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from burnish.errors import InputError
from burnish.groups import Batch, Group
from burnish.model.backbone import PROBE_IDS, PROBE_WINDOW, Backbone
from burnish.model.family import narrowed
from burnish.model.kernel import pieces
from burnish.rollout import Engine, Request, Sampling

log = logging.getLogger("burnish")

# In bfloat16 a deep model gathers rounding, and a router may pick other experts for a few tokens. So three
# rows in four must be this close. A fault puts them about 1 apart.
SHARE_OF_ROWS = {torch.float32: 1.0, torch.bfloat16: 0.75}
TOLERANCES = {torch.float32: 1e-2, torch.bfloat16: 0.25}
DECODED_TOKENS = 8


def is_needed(backbone: Backbone) -> bool:
    """On the CPU, the check that admits a model as it loads is enough for plain attention."""
    device = backbone.device
    return device != torch.device("cpu") or pieces.is_offered(device) or not backbone.only_attends


def check(backbone: Backbone, is_trained: bool, engine: Engine | None) -> None:
    """`engine` samples from this model, if the run does. A model whose samples are not its own is refused."""
    batch, expected = Batch(backbone.probe(), backbone.device), list[Tensor]()

    def trial() -> None:
        actual = _states_and_gradient(backbone, lambda: backbone.states(batch), is_trained)
        for name, ours, plain in zip(("output", "gradient"), actual, expected, strict=False):
            sizes = plain.norm(dim=-1).clamp(min=1e-30)
            _require_small((ours - plain).norm(dim=-1) / sizes, backbone, name)

    with narrowed(backbone.body, PROBE_WINDOW):
        if fault := pieces.fault_in(lambda: expected.extend(_stock_results(backbone, batch, is_trained))):
            log.warning("%s cannot be checked as a whole: %s.", backbone.config.model_type, fault)
            return
        _settle(trial, backbone)
        if engine and (fault := _check_decoding(engine)):
            raise InputError(
                f"This {backbone.config.model_type} model cannot be sampled from: {fault}, even with its own "
                "cache. Upgrade transformers, or train it by sft or dpo, which need no samples."
            )


def _stock_results(backbone: Backbone, batch: Batch, is_trained: bool) -> list[Tensor]:
    with pieces.withheld():
        results = _states_and_gradient(backbone, lambda: backbone.padded(batch, "eager"), is_trained)
    if not all(each.isfinite().all() for each in results):
        raise pieces.Mismatch("its own layers give numbers that are not finite")
    return results


def _check_decoding(engine: Engine) -> str | None:
    """Samples must have the log-probabilities that the stock layers give them."""
    model, backbone = engine.model, engine.model.backbone
    requests = [Request(group.prompt, 2, (number,)) for number, group in enumerate(backbone.probe())]

    @torch.no_grad()
    def trial() -> None:
        sampled = engine.generate(requests, Sampling(DECODED_TOKENS))
        groups = [Group(each.prompt, made) for each, made in zip(requests, sampled, strict=True)]
        batch = Batch(groups, backbone.device)
        with pieces.withheld(), backbone.autocast():
            expected = model.logps(batch, states=backbone.padded(batch, "eager"))
        _require_small((batch["sampler_logp"] - expected).abs(), backbone, "decoding")

    return _settle(trial, backbone)


def _settle(trial: Callable[[], None], backbone: Backbone) -> str | None:
    """Turns off as little as mends the trial: one piece, else all of them, else the packed path too.

    Returns the fault that is left.
    """
    if not (fault := pieces.fault_in(trial)):
        return None
    # The last to be asked for comes first, since it may build on the others.
    suspects = [piece for piece, outcome in reversed(pieces.outcomes.items()) if outcome == pieces.RAN]
    for blamed in [*([each] for each in suspects), suspects]:
        with pieces.withheld(*blamed):
            is_mended = not pieces.fault_in(trial)
        if is_mended:
            break
    else:
        backbone.stop_packing(f"on this device {fault}")
        blamed = suspects if pieces.fault_in(trial) else []
    for piece in blamed:
        pieces.withdraw(piece, fault)
    return None if is_mended else pieces.fault_in(trial)


def _states_and_gradient(backbone: Backbone, run: Callable[[], Tensor], is_trained: bool) -> list[Tensor]:
    """The gradient is that of the embeddings of the probe's ids, which passes through every layer."""
    embeddings = backbone.body.get_input_embeddings()
    shifts: list[Tensor] = []

    def shifted(_: object, ids: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        shifts.append(embedded.new_zeros(PROBE_IDS, embedded.shape[-1], requires_grad=True))
        return embedded + shifts[-1][ids[0]]

    with embeddings.register_forward_hook(shifted), torch.set_grad_enabled(is_trained), backbone.autocast():
        states = run().float()
    if not is_trained:
        return [states.cpu()]
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    (gradient,) = torch.autograd.grad(states, shifts[0], direction.to(backbone.device))
    used = sorted({token for each in backbone.probe() for token in each.prompt})
    return [states.detach().cpu(), gradient.float().cpu()[used]]


def _require_small(errors: Tensor, backbone: Backbone, what: str) -> None:
    dtype = backbone.compute_dtype
    error = float(errors.cpu().quantile(SHARE_OF_ROWS[dtype]))
    if not error <= TOLERANCES[dtype]:
        raise pieces.Mismatch(f"the model's {what} is off by {error:.1e} in the self-check")
