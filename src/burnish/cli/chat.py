"""`burnish chat`."""

from burnish.cli.common import Checkpoint, Count, ModelOrRun, Number, Switch, Text, Texts
from burnish.config.target import find_target
from burnish.errors import InputError


def chat(
    model: ModelOrRun,
    /,
    *,
    vs_base: Switch = None,
    checkpoint: Checkpoint = "best",
    temperature: Number = None,
    max_new_tokens: Count = None,
    system_prompt: Text = None,
    template_arg: Texts = None,
    device: Text = None,
    trust_remote_code: Switch = None,
) -> None:
    """Talk to a model or a run. A line is a message, /new starts afresh, and Ctrl-D leaves.

    Parameters
    ----------
    model
        A Hugging Face model, or a run's folder.
    vs_base
        Have the model that the run started from answer too.
    checkpoint
        Which weights of a run.
    temperature
        If unset, the likeliest token is taken.
    max_new_tokens
        The cap on an answer's length. The run's, or 256.
    system_prompt
        The system message. The run's if unset.
    template_arg
        KEY=VALUE for the chat template. The run's if unset.
    device
        auto, cpu, cuda, cuda:1 or mps.
    trust_remote_code
        Run Python code that comes with the model.
    """
    target = find_target(model, checkpoint)
    if vs_base and not target.base:
        raise InputError(f"--vs-base needs a run's folder, and {model} is none.")
    if temperature is not None and not 0 <= temperature < float("inf"):
        raise InputError("--temperature must be 0 or more.")
    given = {"system_prompt": system_prompt, "template_arg": template_arg, "max_new_tokens": max_new_tokens}
    given |= {"device": device, "trust_remote_code": trust_remote_code}
    settings = target.to_sample(given | {"eval_temperature": temperature})

    from burnish.cli.conversation import converse
    from burnish.display.live import Display
    from burnish.inference.chat import chats_with

    with Display(), chats_with(target, settings, bool(vs_base)) as chats:
        converse(chats, target.recorded.get("prompt_template"))
