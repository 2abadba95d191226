"""`burnish eval`."""

import json
import math
from typing import Annotated, Any

from cyclopts import Parameter

from burnish import launcher
from burnish.cli.common import Checkpoint, Count, Json, ModelOrRun, Number, Switch, Text, Texts
from burnish.config.target import Sampled, Target, find_target
from burnish.errors import InputError

INHERITED = ("reward", "reward_weights", "reward_workers", "reward_timeout", "column", "prompt_template")


def _as_for_grpo(name: str) -> Parameter:
    return Parameter(group="As for grpo", help=Sampled.model_fields[name].description)


def evaluate(
    model: ModelOrRun,
    /,
    *,
    data: Text = None,
    reward: Texts = None,
    samples: Annotated[int, Parameter(metavar="N")] = 1,
    temperature: Number = None,
    max_new_tokens: Count = None,
    pass_mark: Annotated[float, Parameter(metavar="N")] = 1.0,
    checkpoint: Checkpoint = "best",
    vs_base: Annotated[bool, Parameter(show_default=False)] = True,
    as_json: Json = False,
    reward_weights: Annotated[
        list[float] | None, _as_for_grpo("reward_weights"), Parameter(negative="", consume_multiple=True)
    ] = None,
    task: Annotated[Text, _as_for_grpo("task")] = None,
    reward_workers: Annotated[Count, _as_for_grpo("reward_workers")] = None,
    reward_timeout: Annotated[Number, _as_for_grpo("reward_timeout")] = None,
    column: Annotated[Texts, _as_for_grpo("column")] = None,
    top_p: Annotated[Number, _as_for_grpo("top_p")] = None,
    top_k: Annotated[Count, _as_for_grpo("top_k")] = None,
    stop: Annotated[Texts, _as_for_grpo("stop")] = None,
    seed: Annotated[Count, _as_for_grpo("seed")] = None,
    prompt_template: Annotated[Text, _as_for_grpo("prompt_template")] = None,
    system_prompt: Annotated[Text, _as_for_grpo("system_prompt")] = None,
    template_arg: Annotated[Texts, _as_for_grpo("template_arg")] = None,
    chat_template: Annotated[Text, _as_for_grpo("chat_template")] = None,
    raw_prompts: Annotated[Switch, _as_for_grpo("raw_prompts")] = None,
    device: Annotated[Text, _as_for_grpo("device")] = None,
    dtype: Annotated[Text, _as_for_grpo("dtype")] = None,
    cache_gb: Annotated[Number, _as_for_grpo("cache_gb")] = None,
    trust_remote_code: Annotated[Switch, _as_for_grpo("trust_remote_code")] = None,
) -> None:
    """Score a model or a run on a file. A run is compared with its base model, and lends its settings.

    Parameters
    ----------
    model
        A Hugging Face model, or a run's folder.
    data
        The prompts. For a run, its first held-out set if unset.
    reward
        As for grpo. Repeatable. For a run, its own if unset.
    samples
        Answers to each prompt, which gives pass@k up to this k.
    temperature
        If unset, 0 (the likeliest token) for one sample and 1 for more.
    max_new_tokens
        The cap on an answer's length. The run's, or 256.
    pass_mark
        The least value of the first reward that counts as a pass.
    checkpoint
        Which weights of a run.
    vs_base
        Also score the model that a run started from.
    as_json
        Print one line of JSON.
    """
    given = {name: value for name, value in locals().items() if name not in _OWN}
    temperature = float(samples > 1) if temperature is None else temperature
    if samples < 1 or not 0 <= temperature < math.inf or not math.isfinite(pass_mark):
        raise InputError(
            "Give --samples of 1 or more, a --temperature of 0 or more and a finite --pass-mark."
        )
    if samples > 1 and not temperature:
        raise InputError("Greedy samples are all alike. With --samples, give a --temperature above 0.")
    target = find_target(model, checkpoint)
    given |= {"eval_samples": samples, "eval_temperature": temperature}
    if task:
        given |= {"data": data or f"gym:{task}:test", "reward": reward or ["gym"], "task": None}
    elif data is None:
        given["data"] = _held_out(target)
    only_set_aside = not (task or data or target.recorded.get("eval"))
    settings = target.to_sample(given, INHERITED)
    if not settings.reward:
        raise InputError("--reward is required, as in --reward number.")

    from burnish.data.exposure import exposure_of, inherited_by
    from burnish.display.live import Display
    from burnish.display.scorecard import render_scorecard
    from burnish.distributed import processes
    from burnish.inference.scoring import answers_of
    from burnish.inference.weights import as_trained
    from burnish.runlog.scorecard import scorecard

    with Display(), processes.joined(), as_trained(target, vs_base):
        known = exposure_of(target.run) if target.run else inherited_by(target.model)
        ours, theirs = answers_of(settings, str(target), known, only_set_aside), None
        if vs_base and target.base:
            theirs = answers_of(target.for_base(settings), target.base, known, only_set_aside)
    card = scorecard(ours, theirs, samples, pass_mark)
    if not launcher.rank():
        print(json.dumps(card) if as_json else render_scorecard(card))


_OWN = ("model", "samples", "temperature", "pass_mark", "checkpoint", "vs_base", "as_json")


def _held_out(target: Target) -> Any:
    """The first held-out set, or else the data of which the run has set a share aside."""
    recorded = target.recorded
    if sets := recorded.get("eval"):
        return next(iter(sets.values()))
    if not recorded.get("holdout"):
        raise InputError(
            "--data is required, since the run held nothing out." if target.run else "--data is required."
        )
    return recorded["data"]
