"""Builds csrc/ once for each instruction set. Without a compiler the install goes on, and so does the reference.

RFFM_CPP=all, or one instruction set such as RFFM_CPP=avx2, says what to build. A failure then stops the install.
"""

import copy
import os
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

INSTRUCTION_SETS = {"default": []}  # SSE2 or NEON
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma"]
    INSTRUCTION_SETS["avx512_bf16"] = [*INSTRUCTION_SETS["avx512"], "-mavx512bf16"]

REQUIRED = os.environ.get("RFFM_CPP")
if REQUIRED in INSTRUCTION_SETS:
    INSTRUCTION_SETS = {REQUIRED: INSTRUCTION_SETS[REQUIRED]}
elif REQUIRED and REQUIRED != "all":
    raise SystemExit(f"RFFM_CPP is {REQUIRED!r}: choose all, {', '.join(INSTRUCTION_SETS)}")

FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"]


class BuildApart(build_ext):
    """The builds run at once on the same sources, so each needs a folder of its own for the object files."""

    def build_extension(self, ext: Extension) -> None:
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


setup(
    cmdclass={"build_ext": BuildApart},
    options={"build_ext": {"parallel": os.cpu_count()}},
    ext_modules=[
        Extension(
            f"rffm_kernels.cpu._{name}",
            sources=sorted(map(str, Path("csrc").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-fopenmp"],
            optional=not REQUIRED,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
)
