"""Peers that cannot share mmtool's environment. Each is installed under .peers/ on first use."""

import subprocess
import sys
from importlib.metadata import version

from harness import CACHE

REQUIREMENTS = {
    "terratorch": ["terratorch==1.2.11"],  # later ones need Python 3.12
    "docling": ["docling[vlm]==2.155.0"],
    "llmcompressor": ["llmcompressor==0.15.0"],
    # optimum-intel exports SmolVLM only with this transformers.
    "openvino": ["optimum-intel[openvino]==2.2.*", "transformers==4.57.6", "num2words", "pillow", "torchvision"],
}
SAME_TORCH = {"docling", "terratorch", "openvino"}


def python_of(peer):
    python, stamp = CACHE / peer / "bin/python", CACHE / peer / "installed"
    wanted = REQUIREMENTS[peer] + [f"torch=={version('torch').split('+')[0]}"] * (peer in SAME_TORCH)
    if not stamp.exists() or stamp.read_text() != str(wanted):
        subprocess.run([sys.executable, "-m", "venv", CACHE / peer], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        if peer == "openvino":
            subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "openvino-telemetry"], check=True)
        stamp.write_text(str(wanted))
    return python


if __name__ == "__main__":
    for name in sys.argv[1:] or REQUIREMENTS:
        print(python_of(name), flush=True)
