"""A pretend GPU with two devices. Its tensors hold CPU data, and it raises where a real one would.

It rests on private interfaces of torch, and cannot be removed again, so `install` is for a process of its own.
"""

import re
from importlib.resources import files

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from mmtool.core.compute.backends import devices, gpu
from mmtool.core.compute.split import moved

NAME, ROOM = "pretend", 1 << 30
aten = torch.ops.aten
seen = {"operators": set(), "devices": set(), "largest": 0}
_COPIES = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


class Pretend(torch.Tensor):
    @staticmethod
    def __new__(cls, data, device):
        layout = {"strides": data.stride(), "storage_offset": data.storage_offset(), "dtype": data.dtype}
        with torch.inference_mode(False):
            made = torch.Tensor._make_wrapper_subclass(cls, data.shape, device=device, **layout)
        made.held = data
        return made

    def __init__(self, data, device):
        assert data.dtype not in (torch.float64, torch.float8_e4m3fn), f"MPS has no {data.dtype}"
        seen["largest"] = max(seen["largest"], data.untyped_storage().nbytes())

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"{self.device}: {self.held!r}"

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def tolist(self):
        return self.held.tolist()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, new):
        torch.Tensor.data.__set__(self, new)
        self.held = new.held

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        if operator is not aten.scaled_dot_product_attention.default:  # whose parts depend on the device
            result = operator.decompose(*arguments, **options or {})
            if result is not NotImplemented:
                return result
        return _run(operator, *arguments, **options or {})


def _run(operator, *arguments, **options):
    checked = (
        (arguments[0], arguments[2:]) if operator in _INDEXING else (arguments, options)
    )  # indexes may be the host's
    tensors = [one for one in tree_leaves(checked) if isinstance(one, torch.Tensor)]
    places = {one.device for one in tensors if one.ndim or not one.is_cpu}
    if operator in _INDEXING:
        places |= {one.device for one in arguments[1] if isinstance(one, Pretend)}
    assert len(places) <= 1 or operator in _COPIES, f"{operator} got tensors on {places}"
    if operator is aten._adaptive_avg_pool2d.default or operator is aten.adaptive_avg_pool2d.default:
        assert not any(old % new for old, new in zip(arguments[0].shape[-2:], arguments[1], strict=True)), "not on MPS"
    device = torch.device(options.get("device") or next(iter(places), "cpu"))
    device = torch.device(NAME, device.index or 0) if device.type == NAME else device
    seen["operators"].add(operator._schema.name.removeprefix("aten::") + f".{operator._overloadname}")
    seen["devices"].add(str(device))
    given = {id(one.held): one for one in tree_leaves((arguments, options)) if isinstance(one, Pretend)}
    plain, keywords = tree_map(lambda one: one.held if isinstance(one, Pretend) else one, (arguments, options))
    keywords |= {"device": torch.device("cpu")} if "device" in keywords else {}
    result = operator(*plain, **keywords)
    if operator is aten.copy_.default:
        return arguments[0]

    def wrapped(one):
        if not isinstance(one, torch.Tensor) or device.type != NAME:
            return one
        return given[id(one)] if id(one) in given else Pretend(one, device)

    return tree_map(wrapped, result)


class _Backend(gpu.CudaBackend):
    def send(self, tensor):
        return tensor.to(self.device)


class _Module(_DummyBackendModule):
    def device_count(self):
        return 2


def install():
    """From here on, `--device cuda:N` is the pretend device."""
    _setup_privateuseone_for_python_backend(NAME, _Module())
    install.library = library = torch.library.Library("aten", "IMPL")
    for operator in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.default,
        aten.arange.start,
        aten.arange.start_step,
        aten.eye.default,
    ):
        library.impl(
            operator,
            lambda *arguments, operator=operator, **options: _run(operator, *arguments, **options),
            "PrivateUse1",
        )
    library.impl(
        "copy_", lambda target, source, non_blocking=False: _run(aten.copy_.default, target, source), "PrivateUse1"
    )
    library.impl("_local_scalar_dense", lambda tensor: tensor.held.item(), "PrivateUse1")
    load = torch.load  # the device has no storages to load into
    torch.load = lambda file, map_location=None, **options: moved(load(file, "cpu", **options), map_location or "cpu")
    found, backend_for = devices._find_device, devices.backend_for
    devices._find_device = lambda name: torch.device(name.replace("cuda", NAME)) if ":" in name else found(name)
    for module in "runtime", "hardware":
        module = __import__(f"mmtool.core.compute.{module}", fromlist=[""])
        module.backend_for = lambda first, *rest: (_Backend if first.type == NAME else backend_for)(first, *rest)
    figures = {"memory_allocated": 0, "memory_reserved": 0, "max_memory_allocated": 0, "mem_get_info": (ROOM, ROOM)}
    figures |= {"synchronize": None, "reset_peak_memory_stats": None, "empty_cache": None}
    for name, figure in (figures | {"get_device_capability": (7, 5)}).items():
        setattr(torch.cuda, name, lambda *_, figure=figure: figure)


def without_mps_kernel(operators):
    """Those that torch's own list gives kernels for the CPU and CUDA, and nothing that serves MPS."""
    listed = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry.partition("(")[0]: entry for entry in listed.split("\n- func: ")}

    def lacks(name):
        entry = entries.get(name.removesuffix(".default"), "")
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            return lacks(delegate[1])
        return bool(re.search(r"\bCPU\b.*:", entry)) and not re.search(r"\b(MPS|Composite\w+)\b.*:", entry)

    return sorted(filter(lacks, operators))
