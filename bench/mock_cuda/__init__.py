"""A mock CUDA runtime, to run the CUDA path on a machine with no GPU: python -m bench.mock_cuda --help.

It is a library that is preloaded in place of CUDA's own. Torch's allocator, Inductor, CUDA graphs and Triton's compiler
and launcher are all real, and kernels do nothing. So it can count launches, syncs and memory, and enforce the rules of
stream capture. It cannot time or compute anything, and it has no NCCL or cuDNN.

    runtime.c, driver.c         the library
    startup/sitecustomize.py    the values that the host reads from the card
    counts.py                   the counts, for the process that runs on it
    table.py                    those of each job, for the docs
"""

import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_python", "torch_cuda_linalg", "caffe2_nvrtc")
TRITON_CALLS = ("cuInit", "cuCtxGetLimit", "cuCtxSetLimit", "cuOccupancyMaxActiveClusters", "cuTensorMapEncodeIm2col")


class Card(NamedTuple):
    name: str
    arch: int  # 90 for sm_90
    mib: int  # about what torch reports as its total memory
    sms: int


CARDS = {
    card.name: card
    for card in [
        Card("B200", 100, 182_600, 148),
        Card("H200", 90, 143_100, 132),
        Card("H100", 90, 81_000, 132),
        Card("A100", 80, 81_100, 108),
        Card("A100-40GB", 80, 40_300, 108),
        Card("L4", 89, 22_500, 58),
        Card("5090", 120, 32_100, 170),
        Card("4090", 89, 24_100, 128),
        Card("4080", 89, 15_900, 76),
        Card("3060", 86, 11_900, 28),
        Card("T4", 75, 14_900, 40),
        Card("V100", 70, 16_100, 80),
    ]
}


def obstacle() -> str | None:
    """Return why the mock cannot run here, or None if it can."""
    if sys.platform != "linux" or not _installed("nvidia/cu13/include/cuda.h").exists():
        return "the mock CUDA runtime needs a CUDA 13 build of torch, on Linux"
    if not (shutil.which("cc") and shutil.which("nm")):
        return "the mock CUDA runtime needs a C compiler (cc) and binutils (nm)"
    return None


def environment(card: Card, cache: Path) -> dict[str, str]:
    """Return the environment in which Python and its children run on the mock.

    The compilers' caches go into `cache`, so that a real card never meets a choice that was timed on the mock.
    """
    library = _build(cache.resolve())
    paths = [HERE / "startup", ROOT, ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {
        **{f"MOCK_CUDA_{name}": str(value) for name, value in zip(("CARD", "ARCH", "MIB", "SMS"), card, strict=True)},
        "LD_PRELOAD": str(library),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_CACHE_DIR": str(cache.resolve() / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache.resolve() / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(cache.resolve()),
    }


def _installed(path: str) -> Path:
    return Path(str(importlib.metadata.distribution("torch").locate_file(path)))


def _build(cache: Path) -> Path:
    """Return the library, which is compiled once for each version of its source and of torch."""
    source = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.[ch]"), Path(__file__)]))
    key = hashlib.sha256(source + importlib.metadata.version("torch").encode()).hexdigest()[:16]
    if (library := cache / key / "libcuda.so.1").exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    includes = [f"-I{_installed(path)}" for path in ("nvidia/cu13/include", "triton/backends/nvidia/include")]
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        (stubs := Path(folder, "stubs.c")).write_text(_stubs())
        flags = ["-Wall", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-Wl,-Bsymbolic", *includes]
        subprocess.run(["cc", *flags, *HERE.glob("*.c"), stubs, "-ldl", "-o", built := Path(folder, "out")], check=True)
        shutil.copy(built, library.with_name("libcuda.so"))  # the name that Triton 3.6 links against
        built.replace(library)
    return library


def _stubs() -> str:
    """Return C source in which each CUDA call of torch and Triton succeeds. The library's own definitions win."""
    libraries = [_installed(f"torch/lib/lib{name}.so") for name in TORCH_LIBRARIES]
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    names = {
        *re.findall(r" U ((?:__cuda|cuda|cublas|cufft|cusolverDn|cusparse|cu(?!File)[A-Z])\w*)", imports),
        *TRITON_CALLS,
    }
    results = {name: "mock_gemm()" if re.search("[gG]em[mv]", name) else "0" for name in sorted(names)}
    stubs = (f"__attribute__((weak)) int {name}(void) {{ return {result}; }}" for name, result in results.items())
    return "\n".join(["int mock_gemm(void);", *stubs])
