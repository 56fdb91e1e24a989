"""The environment variables that a process forked after `import torch` would read too late."""

from collections.abc import Mapping

COMPILER_PREFIXES = (
    "TORCHDYNAMO",
    "TORCHINDUCTOR",
    "TORCH_COMPILE",
    "TORCH_DYNAMO",
    "TRITON_",
    "AOT_",
    "SYMPY_",
)
"""Read when the compiler is imported, which in a fresh interpreter may be long after torch is."""

_PREFIXES = (
    *COMPILER_PREFIXES,
    *(
        "TORCH",
        "PYTORCH",
        "ATEN_",
        "C10_",
        "FX_",
        "KINETO",
        "FBGEMM",
        "THP_",
        "GLOG_",
        "CUDA",
        "CUBLAS",
        "CUDNN",
    ),
    *("OMP_", "GOMP_", "KMP_", "MKL", "OPENBLAS", "GOTO", "BLIS_", "VECLIB", "DNNL_", "ONEDNN", "LRU_CACHE"),
    *("NPY_", "NUMPY_", "MPMATH_", "TQDM_", "HIP_", "ROCR_", "HSA_", "ZE_", "SYCL_"),
)

# These match a prefix, but are read only when a group is made, or mean nothing to torch.
_READ_LATER = ("TORCHELASTIC_", "TORCH_NCCL_", "TORCH_HOME", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK")


def is_read_at_import(name: str) -> bool:
    return name.startswith(_PREFIXES) and not name.startswith(_READ_LATER)


def import_time_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """The variables that are read at import and differ between two environments."""
    return sorted(
        name for name in {*before, *after} if is_read_at_import(name) and before.get(name) != after.get(name)
    )
