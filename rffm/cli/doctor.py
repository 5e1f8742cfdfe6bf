"""What `rffm doctor` shows: it runs the step of a short model and every other op, and checks each variant chosen."""

import importlib.metadata

import torch

from rffm.config import Config, validate
from rffm.data import open_data
from rffm.objectives import build_task
from rffm.optim import build_step
from rffm.runtime import Runtime, sizes_of
from rffm_kernels import backends, choose_backend, equivalence
from rffm_kernels.table import OPS, Draw, Op

CPU_BATCH_SIZE = 1  # nothing is timed there, so the batch's size decides nothing


def examine(config: Config) -> bool:
    """Print the report, and return whether every variant in use agrees with its reference."""
    runtime = Runtime.of(config)
    packages = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {packages[name]}" for name in ("rffm", "torch", "triton") if name in packages)
    for name, text in {"versions": versions, **runtime.describe()}.items():
        print(f"{name:<11} {text}")

    settings = config.model_dump()
    settings["data"] = {key: settings["data"][key] for key in ("batch_size", "patches")}
    settings["compile"], settings["model"]["layers"] = False, 1
    if runtime.device.type == "cpu":
        settings["data"]["batch_size"] = CPU_BATCH_SIZE
    short = validate(settings)
    build_step(build_task(short), short)(open_data([], short)[0].at(1))

    cases = {problem.op: OPS[problem.op].case(sizes_of(config), [67, 1], 3) for _, problem in backends.tunings}
    for op in (op for op in OPS.values() if op.name not in cases):
        cases[op.name] = op.cases["odd"]
        _run_once(op, runtime)

    healthy = True
    print(f"\n{'op':<18}{'dtype':<10}{'error':<10}variant")
    for (_, (name, device, dtype, _)), tuning in list(backends.tunings.items()):
        op = OPS[name]
        arguments = op.arguments(Draw(dtype, device), *cases[name])
        error = max(equivalence.errors(op, arguments, tuning.variant, equivalence.oracle(op, arguments)).values())
        agrees = error <= op.slack * equivalence.TOLERANCES[dtype]
        healthy &= agrees
        kind, flag = str(dtype).removeprefix("torch."), "" if agrees else "  WRONG"
        place = "" if device.type == runtime.device.type else " (on the CPU)"
        print(f"{name:<18}{kind:<10}{error:<10.1e}{tuning.variant}{place}{flag}")
        for variant, found in sorted(tuning.measured.items(), key=lambda item: item[1].seconds):
            if found.rejection:
                print(f"{'rejected':>38}  {variant}: {found.rejection}")
            elif len(tuning.measured) > 1:
                print(f"{found.seconds * 1e6:35,.0f} us  {variant}")
    return healthy


def _run_once(op: Op, runtime: Runtime) -> None:
    """Have a variant chosen for an op that the step does not call."""
    device, dtype, backend = runtime.device, runtime.dtype, str(runtime.config.backend)
    if op.cpp_only:
        device, dtype, backend = torch.device("cpu"), torch.float32, backend.replace("triton", "auto")
    if device.type == "cpu":  # or `auto` would leave so small a case to torch
        backend = choose_backend(backend, device, dtype).backend
    op.function(*op.arguments(Draw(dtype, device), *op.cases["odd"]), backend=backend)
