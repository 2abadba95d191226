"""burnish's side: its defaults, through the public API, with figures read from the run's log."""

from unittest.mock import patch

import torch
from flops import Cost, forward_flops, matmul_peak, training_flops
from measure import increments, peak_gb, step_record

import burnish
from burnish.config.recipe import read_toml
from burnish.data import PROMPTS, Renderer, open_table
from burnish.model.device import tensor_dtype
from burnish.model.hub import load_tokenizer
from burnish.model.kernel import int16, kernel_name
from burnish.runlog.run import config_path, read_lines, samples_path


def sampled_groups(trained, step, prompts):
    """A step's groups as (prompt ids, completion lengths), and those of them that have an advantage."""
    lengths, with_advantage = {}, set()
    for sample in read_lines(samples_path(trained)):
        if sample["step"] == step:
            lengths.setdefault(sample["row"], []).append(sample["length"])
            if sample.get("advantage"):
                with_advantage.add(sample["row"])
    return [[(prompts[row], lengths[row]) for row in rows] for rows in (lengths, with_advantage)]


def paired_groups(job, step, prompts, tokens):
    """A step's pairs. The log has only their total length, so each side of each is given an even share."""
    size = job["settings"]["batch_size"]
    drawn = [prompts[index] for index in job["order"][(step - 1) * size : step * size]]
    length, extra = divmod(round(tokens) - 2 * sum(map(len, drawn)), 2 * size)
    return [(prompt, [length + (2 * n + side < extra) for side in (0, 1)]) for n, prompt in enumerate(drawn)]


def run(job, out):
    settings_class = getattr(burnish, job["method"])
    settings = settings_class(**job["settings"], data=job["rows"], out=out)
    estimates = []
    with patch("burnish.training.launch.shortfall", lambda footprint, *_: estimates.append(footprint.peak())):
        trained = burnish.train(settings)
    # Read before the counting below allocates anything.
    memory = peak_gb(settings.device)

    renderer, table = (
        Renderer(load_tokenizer(settings.model, trust_remote_code=False)),
        open_table(job["rows"], PROMPTS),
    )
    prompts = [renderer.prompt_ids(table[index]) for index in range(len(table))]
    policy, log, steps = Cost.of(settings.model), trained.history, []
    recorded = read_toml(config_path(trained))
    replays = bool(recorded.get("replay_gb"))
    # One pass samples or, in DPO, is the reference's.
    forward_only, frozen = [policy], "lora_rank" in job["settings"]
    if job["settings"].get("kl_coef"):
        forward_only.append(policy)
    if "teacher" in job["settings"]:
        forward_only.append(Cost.of(settings.teacher))
    for row, tokens in zip(log, increments([row["num_tokens"] for row in log]), strict=True):
        if job["method"] == "DPO":
            groups = with_advantage = paired_groups(job, row["step"], prompts, tokens)
        elif job["method"] == "SFT":  # Of one row.
            groups = with_advantage = [(prompts[0], [round(tokens) - len(prompts[0])])]
        else:
            groups, with_advantage = sampled_groups(trained, row["step"], prompts)
        skipped = row.get("frac_groups_skipped", 0.0)
        phases = {key.removeprefix("timer/"): row[key] for key in row if key.startswith("timer/")}
        del phases["training_step"]
        kinds = {"frozen": frozen, "sampled": replays}
        training = training_flops(with_advantage if skipped else groups, policy, **kinds)
        steps.append(
            step_record(
                row["step_time"],
                tokens,
                sum(sum(lengths) for _, lengths in groups),
                tied=row.get("frac_reward_zero_std"),
                calls=row.get("tools/call_frequency"),
                skipped=skipped,
                phases=phases,
                flops=forward_flops(groups, forward_only) + training,
                training_flops=training,
            )
        )
    dtype = recorded["dtype"]
    with int16.multiplying(dtype == "int16"):
        peak = matmul_peak(settings.device, tensor_dtype(dtype))
    machine = {
        "threads": torch.get_num_threads(),
        "kernel": kernel_name(),
        "dtype": dtype,
        "peak_flops": peak,
    }
    return {"steps": steps, "peak_gb": memory, "estimated_gb": estimates[0] / 1e9, **machine}
