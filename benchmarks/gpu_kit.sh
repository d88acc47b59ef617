#!/bin/sh
# Runs the CUDA tests and gpu.py on a GPU machine that has torch, and no network.
#   benchmarks/gpu_kit.sh pack [3.12]   with .venv active: fill dist/gpu-kit for that Python
#   benchmarks/gpu_kit.sh run [FLAGS]   on the GPU machine, in a copy of the repository with that folder
set -eu
cd "$(dirname "$0")/.."
kit=$PWD/dist/gpu-kit
python=${PYTHON:-python3}

case ${1:-} in
pack)
    rm -rf "$kit"
    "$python" -m pip wheel --quiet --no-deps --wheel-dir "$kit" .
    "$python" -m pip list --format freeze --exclude mmtool > "$kit/versions.txt"
    # What such a machine lacks or has too old, in the versions that are installed here.
    "$python" -m pip download --quiet --no-deps --only-binary :all: --dest "$kit" --python-version "${2:-3.12}" \
        --constraint "$kit/versions.txt" \
        --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 --platform manylinux_2_31_x86_64 \
        braceexpand chardet filelock httpcore2 httpx2 huggingface-hub llguidance loky cloudpickle lxml \
        num2words pillow pillow-heif platformdirs simplejpeg tokenizers transformers truststore \
        hypothesis sortedcontainers pytest-xdist execnet
    du -sh "$kit"
    ;;
run)
    shift
    site=$(mktemp -d)
    trap 'rm -rf "$site"' EXIT
    "$python" -m pip install --quiet --no-index --no-deps --target "$site" "$kit"/*.whl
    export PYTHONPATH="$site" USE_HUB_KERNELS=0 HF_HUB_OFFLINE=1
    status=0
    "$python" -m pytest -n0 tests/models/test_cuda.py || status=$?
    "$python" benchmarks/gpu.py "$@"
    exit $status
    ;;
*)
    sed -n '2,4s/^# //p' "$0"
    exit 2
    ;;
esac
