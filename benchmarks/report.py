"""Turns measurements into Markdown."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

PACKAGES = ("burnish", "trl", "torch", "transformers")


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": named[1] if named else platform.processor() or platform.machine(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in PACKAGES},
    }


def timed(measurement):
    """The first step pays for warm-up and for the optimiser's state."""
    return measurement["steps"][1:]


def per_step(measurement, key):
    return fmean(step[key] for step in timed(measurement))


def median_seconds(runs):
    return median(per_step(each, "seconds") for each in runs)


def mean_of(runs, key, form):
    values = [step[key] for each in runs for step in timed(each)]
    return "-" if None in values else format(fmean(values), form)


def ratio(ours, theirs):
    ratios = [per_step(b, "seconds") / per_step(a, "seconds") for a, b in zip(ours, theirs, strict=True)]
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}x{spread}"


def comparison(ours, peers):
    """Against the fastest of `peers`, which holds TRL's runs by dtype. Several get a ratio each."""
    theirs = min(peers.values(), key=median_seconds)
    both = (ours, theirs)
    each_ratio = {f"to TRL in {dtype}": ratio(ours, runs) for dtype, runs in peers.items() if len(peers) > 1}
    return {
        "dtype": f"{ours[0]['dtype']} / {theirs[0]['settings']['dtype']}",
        "burnish s/step": f"{median_seconds(ours):.2f}",
        "TRL s/step": f"{median_seconds(theirs):.2f}",
        "ratio": ratio(ours, theirs),
        **each_ratio,
        "completion tokens/step": " / ".join(mean_of(runs, "completion_tokens", ".0f") for runs in both),
        "groups tied": " / ".join(mean_of(runs, "tied", ".0%") for runs in both),
        "groups skipped": mean_of(ours, "skipped", ".0%"),
        "peak GB": " / ".join(f"{max(each['peak_gb'] for each in runs):.1f}" for runs in both),
    }


def breakdown(ours, phases, peak):
    steps = [step for each in ours for step in timed(each)]
    rate = sum(step["flops"] for step in steps) / sum(step["seconds"] for step in steps)
    training = sum(step["training_flops"] for step in steps)
    in_training = sum(step["phases"].get("forward_backward", 0) for step in steps)
    cells = {phase: f"{fmean(step['phases'].get(phase, 0) for step in steps):.2f}" for phase in phases}
    speeds = {"useful GFLOP/s": f"{rate / 1e9:.0f}", "share of peak": f"{rate / peak:.0%}"}
    speeds["in training"] = f"{training / in_training / peak:.0%}" if training else "-"
    if "tool" in ours[0]["settings"]:  # The count of FLOPs knows nothing of schemas and results.
        speeds = dict.fromkeys(speeds, "-")
    return cells | speeds | {"estimated GB": f"{max(each['estimated_gb'] for each in ours):.1f}"}


def table(rows, of="workload"):
    header = list(next(iter(rows.values())))
    lines = [[of, *header], ["---", *["---:"] * len(header)]]
    lines += [[name, *cells.values()] for name, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def label(measurement):
    return ", ".join(filter(None, (measurement["workload"], measurement["variant"])))


def report(measurements):
    """Each measurement of burnish is set against TRL's from the same run. Empty with no such pair."""
    peers = {(m["workload"], m["run"], m["variant"]): m for m in measurements if m["side"] == "TRL"}
    peer_dtypes = dict.fromkeys(dtype for *_, dtype in peers)
    paired = [
        m
        for m in measurements
        if m["side"] == "burnish" and all((m["workload"], m["run"], dtype) in peers for dtype in peer_dtypes)
    ]
    if not (peers and paired):
        return ""
    ours = {name: [each for each in paired if label(each) == name] for name in map(label, paired)}
    theirs = {
        name: {dtype: [peers[each["workload"], each["run"], dtype] for each in runs] for dtype in peer_dtypes}
        for name, runs in ours.items()
    }
    phases = {phase for each in paired for step in timed(each) for phase in step["phases"]}
    phases = sorted(phases, key=lambda phase: (phase != "generate", phase == "other", phase))
    first, dtypes = paired[0], dict.fromkeys(each["dtype"] for each in paired)
    peaks = {name: max(each["peak_flops"] for each in paired if each["dtype"] == name) for name in dtypes}
    measured = ", ".join(f"{peak / 1e9:.0f} GFLOP/s in {name}" for name, peak in peaks.items())
    by_phase = {name: breakdown(runs, phases, peaks[runs[0]["dtype"]]) for name, runs in ours.items()}
    versions = ", ".join(f"{name} {number}" for name, number in first["versions"].items())
    return "\n\n".join(
        [
            f"{first['cpu']}, threads: {first['threads']}, {first['system']}, {first['kernel']} kernel, "
            f"on {first['settings']['device']}. Measured matmul peak: {measured}.\n{versions}.",
            f"Runs: {max(map(len, ours.values()))}. Timed steps a run: {len(timed(first))}. Seconds and "
            "ratios are medians over runs. Two figures in a cell are burnish / TRL.\n"
            "A tied group has equal rewards; TRL skips none.",
            table({name: comparison(ours[name], theirs[name]) for name in ours}),
            "burnish's mean seconds a step by phase:",
            table(by_phase),
        ]
    )
