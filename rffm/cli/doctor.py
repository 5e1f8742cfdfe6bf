"""What `rffm doctor` shows: it runs the step of a short model, and then reports every choice that this took."""

import importlib.metadata

from rffm.config import Config, validate
from rffm.data import open_data
from rffm.objectives import build_task
from rffm.optim import build_step
from rffm.runtime import Runtime, sizes_of
from rffm_kernels import backends, equivalence
from rffm_kernels.table import OPS, Draw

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

    healthy = True
    print(f"\n{'op':<18}{'type':<10}{'error':<10}variant")
    for (_, (name, device, dtype, _)), tuning in list(backends.tunings.items()):
        op = OPS[name]
        arguments = op.arguments(Draw(dtype, device), *op.case(sizes_of(config), [67, 1], 3))
        error = max(equivalence.errors(op, arguments, tuning.variant, equivalence.oracle(op, arguments)).values())
        agrees = error <= op.slack * equivalence.TOLERANCES[dtype]
        healthy &= agrees
        kind, flag = str(dtype).removeprefix("torch."), "" if agrees else "  WRONG"
        print(f"{name:<18}{kind:<10}{error:<10.1e}{tuning.variant}{flag}")
        for variant, found in sorted(tuning.measured.items(), key=lambda item: item[1].seconds):
            if found.rejection:
                print(f"{'rejected':>38}  {variant}: {found.rejection}")
            elif len(tuning.measured) > 1:
                print(f"{found.seconds * 1e6:35,.0f} us  {variant}")
    return healthy
