#!/bin/sh
# Runs the CUDA tests and gpu.py on a GPU machine that has torch, and no network.
#   benchmarks/gpu_kit.sh pack [3.12]   where there is a network: fill dist/gpu-kit for that Python
#   benchmarks/gpu_kit.sh run [FLAGS]   on the GPU machine, in a copy of the repository with that folder
set -eu
cd "$(dirname "$0")/.."
kit=$PWD/dist/gpu-kit
python=${PYTHON:-python3}

case ${1:-} in
pack)
    rm -rf "$kit"
    "$python" -m pip wheel --quiet --no-deps --wheel-dir "$kit" .
    # What such a machine lacks, or has too old. Later versions of typer need pydantic.
    "$python" -m pip download --quiet --no-deps --only-binary :all: --dest "$kit" --python-version "${2:-3.12}" \
        --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 --platform manylinux_2_31_x86_64 \
        braceexpand chardet 'filelock>=4.7' httpcore2 httpx2 'huggingface-hub>=2.8' llguidance loky cloudpickle \
        num2words 'pillow>=13' pillow-heif platformdirs simplejpeg tokenizers 'transformers==5.27.*' truststore \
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
