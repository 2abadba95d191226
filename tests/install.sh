#!/usr/bin/env bash
# Installs burnish into a new environment outside the checkout in three ways, and trains with each:
# from a wheel, from the sdist with no compiler, and from the git URL of the checkout's last commit.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python3 -m venv env
export PATH="$work/env/bin:$PATH" PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
pip install build
git clone --quiet "$root" source
python -m build --outdir dist source >/dev/null
cp -r source/recipes .
rm -rf source

trains() {
    kernel=$(python -c "from burnish.model.kernel import kernel_name; print(kernel_name())")
    [[ $kernel == $2 ]] || { echo "$1: the kernel is $kernel" >&2; exit 1; }
    head -4 recipes/data/sums-test.jsonl >few.jsonl
    burnish run recipes/sums.toml --steps 1 --kl-coef 0.01 --batch-size 1 --eval few.jsonl --out "$1" >/dev/null
    test -f "$1/final/config.json" -a -f "$1/report.html"
    echo "$1: trained, with the $kernel kernel"
    rm -rf "$1"
    pip uninstall --yes burnish
}

pip install --constraint "$root/constraints.txt" dist/*.whl
trains wheel 'avx*'
CC=/no/compiler pip install --no-cache-dir dist/*.tar.gz
trains sdist torch
pip install "git+file://$root"
trains git 'avx*'
