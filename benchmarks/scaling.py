"""Prints the time and peak memory of one step at ten times the completions, and on a long completion."""

from compare import measure
from synthetic import make_rows
from workloads import COMMON, grpo

LONG_TOKENS = 4096


def one_step(name, method, rows, settings):
    settings = COMMON | settings | {"steps": 1}
    job = {"side": "burnish", "workload": name, "variant": "", "method": method, "rows": rows}
    result = measure(job | {"settings": settings})
    (step,) = result["steps"]
    print(
        f"| {name} | {step['completion_tokens']} | {step['seconds']:.1f} | {result['peak_gb']:.1f} |",
        flush=True,
    )


def main():
    print("| step | completion tokens | seconds | peak GB |\n| --- | ---: | ---: | ---: |")
    for prompts in (2, 20):
        settings = grpo("regex:e", prompts, 8, cap=32, skip_flat_groups=False)
        one_step(f"{prompts} x 8 completions", "GRPO", make_rows("chat")[:prompts], settings)
    row = {
        "prompt": "Count to eight, again and again.",
        "completion": "1 2 3 4 5 6 7 8 " * (LONG_TOKENS // 16),
    }
    one_step("one long completion", "SFT", [row], {"batch_size": 1})


if __name__ == "__main__":
    main()
