"""The best rate that one large matrix product reaches here. Each limit in docs/performance.md is derived from it."""

import os
import sys
import timeit

from harness import AVX2_CAP, print_header, print_machine, print_row

os.environ |= AVX2_CAP if "--avx2" in sys.argv else {}

import torch

from mmtool.core.compute.hardware import Hardware

ROWS, WIDTH, OUTPUTS = 1024, 1024, 4096

print_machine()
print_header("One product, on all cores", "Precision", "GOP/s")
for precision in "int8", "float32":
    layer, rows = Hardware("cpu").runtime(precision).linear(torch.randn(OUTPUTS, WIDTH)), torch.randn(ROWS, WIDTH)
    seconds = min(timeit.repeat(lambda layer=layer, rows=rows: layer(rows), number=1, repeat=100))
    print_row(precision, f"{2 * ROWS * WIDTH * OUTPUTS / seconds / 1e9:.0f}")
