"""Checks and times the GPU path in about 25 minutes, and writes one JSON file to attach to a report.

It needs no network and no model. Each stage has a process of its own and a time limit, so a crash costs only
that stage, and the file is whole after each. With --rehearse, a CPU stands in wherever it can.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
LIBRARIES = ("burnish", "torch", "triton", "transformers", "peft", "numpy")
PYTEST = (sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-rfE", "-p", "no:cacheprovider")
GPU_TESTS = ("tests/device", "tests/scale/test_devices.py")
RESULT = "{result}"
ENDING_LINES = 40
# A CPU interprets every kernel.
REHEARSAL_PATIENCE = 8


@dataclass(frozen=True)
class Stage:
    part: str
    seconds: int
    """The limit. Those of a part come to under ten minutes."""
    on_a_gpu: tuple[str, ...] | None
    rehearsed: tuple[str, ...] | None


def measuring(part, seconds, name):
    command = (sys.executable, str(HERE / "gpu_stages.py"), name, RESULT)
    return Stage(part, seconds, command, (*command, "--rehearse"))


SANITIZER = ("compute-sanitizer", "--error-exitcode", "1", "--target-processes", "all")
STAGES = {
    "tests": Stage(
        "right", 330, (*PYTEST, "-n", "4", "-m", "gpu", *GPU_TESTS), (*PYTEST, "-n", "auto", "tests/device")
    ),
    "sanitizer": Stage(
        "right",
        150,
        (*SANITIZER, *PYTEST, "-m", "gpu and not rehearsal", "tests/device/test_kernels.py"),
        None,
    ),
    "compiled": Stage("right", 60, None, (sys.executable, "tests/device/compiler.py", RESULT)),
    "counts": Stage("right", 60, None, (sys.executable, str(HERE / "counts.py"), "--json", RESULT)),
    "self-check": measuring("right", 100, "self_check"),
    "attention": measuring("fast", 120, "attention"),
    "decoding": measuring("fast", 220, "decoding"),
    "generate": measuring("fast", 100, "generate"),
    "micro-batch": measuring("fast", 140, "micro_batch"),
    "target": measuring("whole", 500, "target"),
    "learning": measuring("whole", 80, "learning"),
}
PARTS = list(dict.fromkeys(stage.part for stage in STAGES.values()))


def machine(is_rehearsal):
    """Asked of another process, so that this one never holds any of the GPU."""
    found = {"python": platform.python_version(), "system": platform.platform(), "cores": os.cpu_count()}
    found |= {
        name: next((each.version for each in metadata.distributions(name=name)), None) for name in LIBRARIES
    }
    if is_rehearsal:
        return found
    ask = "import torch; print(torch.cuda.get_device_properties(), 'CUDA', torch.version.cuda)"
    answer = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True)
    parts = [each for each in answer.stdout.strip().split(", ") if not each.startswith(("uuid", "pci_"))]
    return found | {"gpu": ", ".join(parts)}


def run(command, seconds):
    """The stage's outcome, and whatever figures it had written by its end."""
    if not shutil.which(command[0]):
        return {"outcome": "skipped", "reason": f"{command[0]} is not installed"}
    with tempfile.TemporaryDirectory(prefix="burnish-gpu-") as folder:
        result, log, started = Path(folder, "result.json"), Path(folder, "log"), time.monotonic()
        # What a killed stage leaves goes with this folder. The sanitizer sees only plain allocations.
        more = {"TMPDIR": folder} | (
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if command[0] == SANITIZER[0] else {}
        )
        with log.open("wb") as output:
            arguments = [str(result) if each == RESULT else each for each in command]
            process = psutil.Popen(arguments, cwd=ROOT, env=os.environ | more, stdout=output, stderr=output)
            try:
                outcome = "failed" if process.wait(seconds) else "passed"
            except psutil.TimeoutExpired:
                outcome = "timed out"
            finally:
                end(process)
        found = {"outcome": outcome, "seconds": round(time.monotonic() - started)}
        printed = log.read_text(errors="replace").replace(str(ROOT), ".").replace(str(Path.home()), "~")
        if result.exists():
            found["figures"] = json.loads(result.read_bytes())
        return found | {"ending": printed.splitlines()[-(1 if outcome == "passed" else ENDING_LINES) :]}


def end(process):
    if process.is_running():
        for each in (*process.children(recursive=True), process):
            each.kill()
        process.wait()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    known = [*PARTS, *STAGES]
    parser.add_argument("names", nargs="*", metavar="PART", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with a tiny model")
    parser.add_argument("--out", type=Path, metavar="FILE", help="gpu-report.json, or rehearsal-report.json")
    arguments = parser.parse_args(argv)
    for name in set(arguments.names) - set(known):
        parser.error(f"there is no part or stage '{name}'. Choose from {', '.join(known)}.")
    out = arguments.out or Path("rehearsal-report.json" if arguments.rehearse else "gpu-report.json")
    report = {"rehearsal": arguments.rehearse, "machine": machine(arguments.rehearse), "stages": {}}
    if report["machine"].get("gpu") == "":
        parser.exit(2, "torch sees no CUDA GPU here. `make rehearse` runs what a CPU can stand in for.\n")
    if not os.access(out.parent, os.W_OK) or out.is_dir():
        parser.error(f"cannot write to {out}. Choose another --out.")

    for name, stage in STAGES.items():
        command = stage.rehearsed if arguments.rehearse else stage.on_a_gpu
        if command and (not arguments.names or {name, stage.part} & set(arguments.names)):
            print(f"{name}: ", end="", flush=True)
            found = run(command, stage.seconds * (REHEARSAL_PATIENCE if arguments.rehearse else 1))
            report["stages"][name] = found
            out.write_text(json.dumps(report, indent=1))
            print(f"{found['outcome']}, {found.get('reason') or str(found['seconds']) + ' s'}")
            if found["outcome"] in ("failed", "timed out"):
                print(*(f"    {line}" for line in found["ending"]), sep="\n")
    if not report["stages"]:
        parser.error(f"none of those runs {'in a rehearsal' if arguments.rehearse else 'on a GPU'}.")
    print(f"The report is {out}." + (" Its times say nothing of a GPU." if arguments.rehearse else ""))
    return any(each["outcome"] in ("failed", "timed out") for each in report["stages"].values())


if __name__ == "__main__":
    sys.exit(main())
