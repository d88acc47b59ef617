"""The operations that each target does with instructions of its own. No kernel names one itself."""

from collections.abc import Sequence

from llvmlite import ir

from mmtool.core.compute.backends.jit.language import F32, I8, I16, I32, Builder, Value


def dot_int8(k: Builder, sums: Value, codes: Value, weights: Value) -> Value:
    """Add four products of a code and an int8 weight to each lane. See `Target.saturates` and `Target.zero_code`."""
    target, operands = k.target, (codes.bits_as(I8).ir, weights.bits_as(I8).ir)
    if target.is_arm:
        return k.call(f"llvm.aarch64.neon.{target.dot}.v4i32.v16i8", sums.ir.type, sums.ir, *operands)
    if not target.saturates:
        return k.call(f"llvm.x86.avx512.vpdpbusd.{32 * k.lanes}", sums.ir.type, sums.ir, *operands)
    name = "llvm.x86.avx512.pmaddubs.w.512" if k.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    pairs = k.call(name, ir.VectorType(I16, 2 * k.lanes), *operands)
    return dot_int16(k, sums, pairs, k.vector([1] * pairs.lanes, I16))


def dot_int16(k: Builder, sums: Value, left: Value, right: Value) -> Value:
    """Add two int16 x int16 products to each lane. Only x86 does that faster than in float32."""
    operands = left.bits_as(I16).ir, right.bits_as(I16).ir
    if not k.target.saturates:
        return k.call(f"llvm.x86.avx512.vpdpwssd.{32 * k.lanes}", sums.ir.type, sums.ir, *operands)
    name = "llvm.x86.avx512.pmaddw.d.512" if k.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
    return sums + k.call(name, sums.ir.type, *operands)


def signed_lookup(k: Builder, magnitudes: Sequence[float], codes: Value) -> Value:
    """One of eight `magnitudes` by each code's lowest three bits, negated if its fourth bit is set."""
    kind = ir.VectorType(F32, k.lanes)
    if k.lanes == 16:
        table = k.vector([*magnitudes, *(-magnitude for magnitude in magnitudes)])
        return k.call("llvm.x86.avx512.permvar.sf.512", kind, table.ir, codes.ir)
    if k.target.is_arm:  # it looks up bytes, so each lane asks for its four
        halves = (k.vector(magnitudes[start : start + 4]).bits_as(I8).ir for start in (0, 4))
        places = ((codes & 7) * 0x04040404 + 0x03020100).bits_as(I8).ir
        chosen = k.call("llvm.aarch64.neon.tbl2.v16i8", places.type, *halves, places)
    else:
        chosen = k.call("llvm.x86.avx2.permps", kind, k.vector(magnitudes).ir, codes.ir)
    return (chosen.bits_as(I32) | (codes & 8) << 28).bits_as(F32)


def coarse_exp2(k: Builder, power: Value) -> Value:
    """2^power within 8e-5, which is finer than attention's integer weights. The power must not overflow."""

    def cubic(fraction: Value) -> Value:
        return fraction.fma(0.07802436, 0.22606774).fma(fraction, 0.69583313).fma(fraction, 0.99992528)

    if k.lanes == 16:  # AVX-512 has an instruction for the fraction, and one to add the rest to the exponent
        unmasked = power.ir, I16(-1), I32(4)
        fraction = k.call("llvm.x86.avx512.mask.reduce.ps.512", power.ir.type, power.ir, I32(9), *unmasked)
        return k.call("llvm.x86.avx512.mask.scalef.ps.512", power.ir.type, cubic(fraction).ir, power.ir, *unmasked)
    whole = k.intrinsic("llvm.floor", bounded := power.max(-8.0))
    return (cubic(bounded - whole).bits_as(I32) + ((whole + 1.5 * 2**23).bits_as(I32) << 23)).bits_as(F32)
