"""Says how much memory a run will need, and what to change if the device has less."""

from dataclasses import replace

from burnish.runtime.memory import FEWEST_TOKENS, GB, LEAST_CACHE_GB, Footprint

SUGGESTED_RANK = 16
MOST_SHARDS = 1024


def describe(footprint: Footprint, total: float) -> str:
    parts = {
        "throughout": footprint.standing(),
        "while training": footprint.training(),
        "while sampling": footprint.sampling(),
    }
    lines = [f"Memory, estimated: {footprint.peak() / GB:.1f} GB a process, of {total / GB:.1f} GB."]
    for when, sizes in parts.items():
        if listed := [f"{name} {size / GB:.2f}" for name, size in sizes.items() if size >= 0.005 * GB]:
            lines.append(f"  {when:<16}{', '.join(listed)}")
    return "\n".join(lines)


def shortfall(footprint: Footprint, total: float, processes: int) -> str | None:
    """None if the run fits. Otherwise the changes that would make it."""
    if footprint.peak() <= total:
        return None
    lean = replace(footprint, token_budget=FEWEST_TOKENS, cache_gb=LEAST_CACHE_GB)
    changes = {f"--token-budget {FEWEST_TOKENS} --cache-gb {LEAST_CACHE_GB}": lean}
    if not footprint.lora_rank:
        changes[f"--lora-rank {SUGGESTED_RANK}"] = replace(lean, lora_rank=SUGGESTED_RANK)
    counts = range(max(processes, 2), MOST_SHARDS)
    if count := next((each for each in counts if replace(lean, shards=each).peak() <= total), None):
        changes[f"--shard on {count} devices of this size"] = replace(lean, shards=count)
    fitting = [f"{way} ({each.peak() / GB:.1f} GB)" for way, each in changes.items() if each.peak() <= total]
    return (
        f"The run needs about {footprint.peak() / GB:.1f} GB a process, and there are {total / GB:.1f} GB. "
        + (f"It would fit with {', or with '.join(fitting)}." if fitting else "Take a smaller model.")
    )
