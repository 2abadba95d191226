"""Says how much memory a run will need, and what to change if the device has less."""

from dataclasses import replace

from burnish.runtime.memory import FEWEST_TOKENS, GB, LEAST_CACHE_GB, Footprint

SUGGESTED_RANK = 16
MOST_SHARDS = 1024


def describe(footprint: Footprint) -> str:
    parts = {
        "throughout": footprint.standing(),
        "while training": footprint.training(),
        "while sampling": footprint.sampling(),
    }
    lines = [
        f"Memory, estimated: {footprint.peak() / GB:.1f} GB a process, of {footprint.total / GB:.1f} GB."
    ]
    for when, sizes in parts.items():
        if listed := [f"{name} {size / GB:.2f}" for name, size in sizes.items() if size >= 0.005 * GB]:
            lines.append(f"  {when:<16}{', '.join(listed)}")
    lines.append(f"--token-budget {footprint.token_budget}: {_use_of_the_budget(footprint)}.")
    if footprint.sampled_tokens:
        held = footprint.cache_gb * GB / max(footprint.cached_token_bytes, 1)
        share = min(held / footprint.sampled_tokens, 1)
        lines.append(
            f"--cache-gb {footprint.cache_gb:g}: room for {held:,.0f} tokens, "
            f"which is {share:.0%} of a step if every completion reaches the cap."
        )
    return "\n".join(lines)


def _use_of_the_budget(footprint: Footprint) -> str:
    if footprint.longest_pass <= footprint.token_budget:
        return "no layer is computed twice"
    share = 1 - footprint.token_budget / footprint.longest_pass
    return f"a pass of {footprint.longest_pass:,.0f} tokens has {share:.0%} of its layers computed twice"


def shortfall(footprint: Footprint, processes: int) -> str | None:
    """None if the run fits. Otherwise the changes that would make it."""
    if footprint.fits():
        return None
    lean = replace(footprint, token_budget=FEWEST_TOKENS, cache_gb=LEAST_CACHE_GB, replay_gb=0.0)
    if lean.fits():
        suited = min(lean.with_budgets(), lean, key=lambda each: not each.fits())
        flags = f"--token-budget {suited.token_budget} --cache-gb {suited.cache_gb:g}"
        changes = {f"{flags} --replay-gb 0" if footprint.replay_gb else flags: suited}
    else:
        changes = {}
        if not footprint.lora_rank:
            changes[f"--lora-rank {SUGGESTED_RANK}"] = replace(lean, lora_rank=SUGGESTED_RANK).with_budgets()
        rank = footprint.lora_rank or SUGGESTED_RANK
        if not (footprint.quantize or replace(lean, lora_rank=rank).fits()):
            small = replace(lean, lora_rank=rank, quantize="4bit", shards=1)
            changes[f"--lora-rank {rank} --quantize 4bit"] = small.with_budgets()
        counts = range(0) if footprint.quantize else range(max(processes, 2), MOST_SHARDS)
        if count := next((each for each in counts if replace(lean, shards=each).fits()), None):
            changes[f"--shard on {count} devices of this size"] = replace(lean, shards=count).with_budgets()
    fitting = [f"{way} ({each.peak() / GB:.1f} GB)" for way, each in changes.items() if each.fits()]
    return (
        f"The run needs about {footprint.peak() / GB:.1f} GB a process, "
        f"and there are {footprint.total / GB:.1f} GB. "
        + (f"It would fit with {', or with '.join(fitting)}." if fitting else "Take a smaller model.")
    )
