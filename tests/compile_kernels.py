"""Compiles every Triton kernel for the architecture in `argv`, which needs no GPU.

This is a script because Triton cannot both interpret and compile in one process.
"""

import itertools
import sys

import torch
import triton
from helpers import CASES
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import torchgd
from torchgd.kernels import cuda, gram_cuda
from torchgd.kernels.table import Kind

target = GPUTarget("cuda", int(sys.argv[1]), 32)
variants = set()
for name, cases in CASES.items():
    for options in (cases[0], cases[-1]):
        optimizer = getattr(torchgd, name)([torch.zeros(1)], **options)
        variants.add((optimizer._rule, tuple(map(bool, optimizer._keys(optimizer.defaults)))))

for (rule, (*slots, counted)), itemsize in itertools.product(variants, (4, 8)):
    kernels = cuda.Kernels(rule, Kind(torch.device("cpu"), itemsize, tuple(slots), counted))
    for kernel in filter(None, (kernels.update, kernels.partial_norms, kernels.count)):
        signature = dict(zip(kernel.source.arg_names, ("i64", "i64", "i32"), strict=True))
        source = ASTSource(kernel.source, signature)
        ptx = triton.compile(source, target, kernel.options).asm["ptx"]
        assert f".target sm_{target.arch}" in ptx
        if kernel is not kernels.count:
            assert ("ld.global.v4.b32" if itemsize == 4 else "ld.global.v2.b64") in ptx, (
                "narrow loads"
            )
        if itemsize == 8 and kernel is kernels.update:
            assert ".f32" not in ptx, "single precision in a float64 kernel"
        print("compiled", kernel.source.__name__, rule.update.__name__, slots, itemsize)

for dtype, columns, same in itertools.product(("*fp32", "*fp64"), (10, 1000), (True, False)):
    kernel = gram_cuda.cross_products
    options = gram_cuda.launch_options(columns, columns if same else 1)
    constants = {name: options.pop(name) for name in ("TILE_A", "TILE_B", "STEP")} | {"SAME": same}
    if columns == 10:
        constants |= {"weights": None, "index": None}
    signature = dict.fromkeys(kernel.arg_names, "i32") | {"A": dtype, "B": dtype, "index": "*i64"}
    signature |= dict.fromkeys(("weights", "shift", "sums"), "*fp64") | {"n": "i64", "share": "i64"}
    signature |= dict.fromkeys(constants, "constexpr")
    ptx = triton.compile(ASTSource(kernel, signature, constants), target, options).asm["ptx"]
    assert "f64.f64.f64.f64" in ptx, "no float64 matrix instruction"
    print("compiled cross_products", dtype, columns, same)
