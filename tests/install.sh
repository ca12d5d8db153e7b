#!/usr/bin/env bash
# Installs the last commit as a wheel and from a git URL, and runs both main jobs from another folder.
# Then, with the last Python, adds each extra beside PyTorch and transformers, which must keep working.
# Usage: tests/install.sh PYTHON...    Set UV to uv's path to install the dependencies faster.
set -euo pipefail
unset PYTHONPATH

root=$(cd "$(dirname "$0")/.." && pwd)
url="git+file://$root@$(git -C "$root" rev-parse HEAD)"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export JAX_COMPILATION_CACHE_DIR="$scratch/programs"

run_jobs() (
    cd "$(mktemp -d "$scratch/work.XXXX")"
    mkdir -p photos/cat
    cp "$root"/tests/tta_jax/golden/*.png photos/cat
    cp -r "$root"/tests/tta_jax/golden/hf_vit "$root"/tests/nvdp_jax/data/{bert,reviews.csv} .
    "$bin/python" -c "from tta_jax import _class_folders as c; assert len(c.imagenet_wnids()) == 1000"
    "$bin/dp-tta" adapt photos --model hf_vit --epsilon 10 --out adapted --ledger spent.sqlite --budget 20
    "$bin/dp-tta" evaluate photos --model adapted
    "$bin/nvdp" train reviews.csv --encoder bert --release-epsilon 8 --epochs 1 --out model
    "$bin/nvdp" release reviews.csv --model model --out release.safetensors
    "$bin/nvdp" predict release.safetensors --model model/receiver --predictions labels.csv
    test "$(wc -l < labels.csv)" -eq 9

    # Following the advice of the error for a missing extra must mend it.
    plot=("$bin/dp-account" plot --noise-multiplier 1 --delta 1e-6 --out curve.png)
    if "${plot[@]}" 2> error; then exit 1; fi
    grep -F "pip install 'dp-jax[plot]'" error
    "$bin/pip" install --quiet --no-compile 'dp-jax[plot]'
    "${plot[@]}"
)

check_extras() (
    cd "$scratch"
    rm -rf beside-torch
    "$python" -m venv beside-torch
    bin="$scratch/beside-torch/bin"
    # In separate commands, as users do: pip then ignores what the installed packages require.
    "$bin/pip" install --quiet --no-compile torch==2.13.0 transformers
    wheel=$(echo dist/*.whl)
    for extra in "" "[poisson]" "[audio]" "[dicom]" "[plot]" "[haiku]" "[tfds]" "[demo]" "[bench]" "[peers]"; do
        "$bin/pip" install --quiet --no-compile "$wheel$extra"
        "$bin/pip" check
        "$bin/python" -c "import torch, tta_jax, nvdp_jax; from transformers import BertModel"
        echo "PASSED: dp-jax$extra beside PyTorch"
    done
    # These are large, so it is enough that they would change nothing that is installed.
    "$bin/pip" freeze --exclude dp-jax > installed.txt
    for pair in cuda:jax-cuda12-plugin tpu:libtpu; do
        extra="[${pair%:*}]" plugin="${pair#*:}"
        if "$bin/pip" index versions "$plugin" &> /dev/null; then
            "$bin/pip" install --quiet --dry-run --constraint installed.txt "$wheel$extra"
            echo "PASSED: dp-jax$extra resolves beside PyTorch"
        else
            echo "NOT CHECKED: dp-jax$extra, since the index has no $plugin for this system"
        fi
    done
)

for python in "${@:-python3}"; do
    rm -rf "$scratch/venv" "$scratch/dist"
    "$python" -m venv "$scratch/venv"
    bin="$scratch/venv/bin"
    "$bin/pip" wheel --quiet --no-deps --no-cache-dir --wheel-dir "$scratch/dist" "$url"

    if [ -n "${UV:-}" ]; then
        "$UV" pip install --quiet --python "$bin/python" "$scratch"/dist/*.whl
    fi
    "$bin/pip" install --quiet "$scratch"/dist/*.whl
    run_jobs
    echo "PASSED: the wheel on $("$bin/python" --version)"

    "$bin/pip" uninstall --quiet --yes dp-jax matplotlib
    "$bin/pip" install --quiet --no-cache-dir "$url"
    run_jobs
    echo "PASSED: the git URL on $("$bin/python" --version)"
done

check_extras
