"""Counter-based random numbers: a hash of (seed, step, token), so that one pass serves rows with different seeds.

torch's generators would need one call per seed.
"""

import hashlib

import torch
from torch import Tensor


def noise_key(seed: int, step: int) -> bytes:
    """Two int32 words."""
    return hashlib.blake2b(f"{seed} {step}".encode(), digest_size=8).digest()


def counter_based_noise(keys: Tensor, count: int) -> Tensor:
    """(rows, 2) int32 keys -> (rows, count) draws from the exponential distribution."""
    counters = torch.arange(count, dtype=torch.int32, device=keys.device)
    bits = _mix_(_mix_(counters ^ keys[:, :1]).add_(keys[:, 1:]))
    # The smallest draws decide a sample, and `log1p` keeps all 31 bits for them.
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_()


def _mix_(words: Tensor) -> Tensor:
    """MurmurHash3's finalizer, in place. torch's int32 is signed, so each shift is masked."""
    for shift, factor in (16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32), (16, 1):
        words.bitwise_xor_((words >> shift).bitwise_and_((1 << 32 - shift) - 1)).mul_(factor)
    return words
