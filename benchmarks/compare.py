"""Times burnish and TRL side by side, and prints the comparison as Markdown.

Each side trains in a process of its own, on the same rows in each step. Loading, saving and the first step
are not timed. Each run takes other rows and another seed.
"""

import argparse
import atexit
import functools
import json
import os
import random
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from report import label, machine, per_step, report
from synthetic import make_rows
from workloads import CALLER, COMMON, HYBRID, HYBRID_SHAPE, SMALL, WORKLOADS

from burnish.data import PROMPTS, Order, open_table
from burnish.errors import InputError
from burnish.model.device import pick_device, pick_dtype
from burnish.model.kernel import int16

HERE = Path(__file__).resolve().parent
ENVIRONMENT = {
    # glibc's defaults map each large tensor afresh, and the page faults would slow TRL most.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 * 2**30),
    "MALLOC_TOP_PAD_": str(256 * 2**20),
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class SideFailed(Exception):
    pass


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; all by default")
    add("--runs", type=int, default=1, metavar="N", help="times to repeat each comparison (default 1)")
    add("--steps", type=int, default=3, metavar="N", help="steps a run, with the untimed first (default 3)")
    add("--json", type=Path, metavar="FILE", help="append each measurement to this file, as one JSON line")
    add("--data-dir", type=Path, metavar="DIR", help="use this folder's chat.jsonl and so on, and rewards.py")
    add("--device", default="cpu", help="cpu (the default), or an accelerator such as cuda")
    dtypes = ["auto", "float32", "bfloat16"]
    add("--dtype", default="auto", choices=dtypes, help="of both sides. Under auto, TRL has its fastest")
    add("--model", help="use this model in place of every workload's, teachers too")
    add("--max-new-tokens", type=int, metavar="N", help="use this cap in place of every workload's")
    arguments = parser.parse_intermixed_args(argv)
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload '{name}'. Choose from {', '.join(WORKLOADS)}.")
    for name, least in {"runs": 1, "steps": 2, "max_new_tokens": 1}.items():
        if (value := getattr(arguments, name)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} must be {least} or more.")
    return arguments


def load_rows(data, folder):
    if folder is None or (data == "sums" and not (folder / "sums.jsonl").exists()):
        return make_rows(data)
    table = open_table(str(folder / f"{data}.jsonl"), PROMPTS)
    return [table[index].columns for index in range(len(table))]


def _may_be_int16(arguments):
    return arguments.dtype == "auto" and arguments.device == "cpu" and int16.is_faster()


def peer_dtypes(asked, device):
    """Those that may be TRL's fastest, with the likeliest first. Its bfloat16 is mixed precision."""
    units = ("avx512_bf16", "amx_bf16", "bf16")
    if (asked, device) == ("auto", "cpu") and any(map(torch.cpu.get_capabilities().get, units)):
        return ["bfloat16", "float32"]
    return [pick_dtype(asked, pick_device(device))]


def jobs_of(name, run, arguments):
    """One run of a workload: a job for each of burnish's variants, and for each of TRL's dtypes."""
    workload = WORKLOADS[name]
    settings = COMMON | workload.settings | {"steps": arguments.steps, "seed": run}
    settings |= {"device": arguments.device, "dtype": arguments.dtype}
    overrides = dict.fromkeys(("model", "teacher"), arguments.model) | {
        "max_new_tokens": arguments.max_new_tokens
    }
    settings |= {key: value for key, value in overrides.items() if value and key in settings}
    if "reward" in settings:
        rewards = (arguments.data_dir or HERE).resolve() / "rewards.py"
        if not rewards.is_file():
            raise InputError(f"{rewards} is missing. It must define {settings['reward']}.")
        settings["reward"] = f"{rewards}:{settings['reward']}"

    # A run is exactly one epoch. burnish shuffles it, and TRL is given that order and told not to.
    source, count = load_rows(workload.data, arguments.data_dir), arguments.steps * settings["batch_size"]
    rows = [source[index % len(source)] for index in range(run * count, (run + 1) * count)]
    job = {"workload": name, "run": run, "method": workload.method, "rows": rows}
    job["order"] = Order(count, seed=run).take(count)
    ours = [
        job | {"side": "burnish", "variant": variant, "settings": settings | changes}
        for variant, changes in workload.variants.items()
        if "dtype" not in changes or _may_be_int16(arguments)
    ]
    theirs = [
        job | {"side": "TRL", "variant": dtype, "settings": settings | {"dtype": dtype}}
        for dtype in peer_dtypes(arguments.dtype, arguments.device)
    ]
    # The sides take turns to go first, so that a machine that drifts favours neither.
    return theirs + ours if run % 2 else ours + theirs


def save_hybrid(folder):
    """In bfloat16, as models are published."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("eos", "pad")}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", vocab_size=len(tokenizer), **ids, **HYBRID_SHAPE
    )
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_caller(folder):
    worked_sums = runpy.run_path(str(HERE.parent / "recipes" / "make_data.py"))["worked_sums"]
    rows = worked_sums(random.Random(0), 96, one_in=1, digits=(5, 6))
    data = folder.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", SMALL, "--data", data, "--tool", f"{HERE / 'tools.py'}:add", "--out", folder]
    subprocess.run([sys.executable, "-m", "burnish", "sft", *flags], check=True, capture_output=True)
    return str(folder / "final")


@functools.cache
def made_model(name):
    folder = tempfile.mkdtemp(prefix="burnish-benchmark-")
    atexit.register(shutil.rmtree, folder)
    return {HYBRID: save_hybrid, CALLER: save_caller}[name](Path(folder, "model"))


def measure(job):
    with tempfile.TemporaryDirectory(prefix="burnish-benchmark-") as folder:
        settings = job["settings"]
        made = {"model": made_model(settings["model"])} if settings["model"] in (HYBRID, CALLER) else {}
        made |= {"tool": f"{HERE / 'tools.py'}:{settings['tool']}"} if "tool" in settings else {}
        Path(folder, "job.json").write_text(json.dumps(job | {"settings": job["settings"] | made}))
        process = subprocess.run(
            [sys.executable, HERE / "measure.py", folder],
            env=os.environ | ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if process.returncode:
            ending = "\n".join(process.stdout.splitlines()[-30:])
            raise SideFailed(
                f"{ending}\n{job['side']} failed on {label(job)}, with status {process.returncode}."
            )
        result = json.loads(Path(folder, "result.json").read_bytes())
    return {key: job[key] for key in job if key not in ("rows", "order")} | result | machine()


def append(path, text):
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another --json.") from None


def main(argv=None):
    arguments, measurements, status = parse_arguments(argv), [], 0
    names = dict.fromkeys(arguments.workloads or WORKLOADS)
    try:
        jobs = [
            job for run in range(arguments.runs) for name in names for job in jobs_of(name, run, arguments)
        ]
        if arguments.json:
            append(arguments.json, "")
        for number, job in enumerate(jobs, 1):
            print(
                f"[{number}/{len(jobs)}] {job['side']} on {label(job)}: ", end="", file=sys.stderr, flush=True
            )
            measurements.append(measure(job))
            print(f"{per_step(measurements[-1], 'seconds'):.2f} s a step", file=sys.stderr)
            if arguments.json:
                append(arguments.json, json.dumps(measurements[-1]) + "\n")
    except (InputError, SideFailed) as error:
        print(error, file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = 130
    if text := report(measurements):
        print(text)
    return status


if __name__ == "__main__":
    sys.exit(main())
