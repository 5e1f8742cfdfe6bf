import numpy as np
import pytest
import torch

from rffm_kernels.equivalence import tensors_in
from tests.support import GPU, TRITON


def pytest_collection_modifyitems(items):
    """Leave out the cases in which an op has no kernel, and calls torch's own layer."""

    def calls_torch(op=None, backend="cpu", dtype=torch.float32, **_):
        return getattr(op, "cpp_only", False) and (backend == "triton" or dtype != torch.float32)

    items[:] = [item for item in items if not (hasattr(item, "callspec") and calls_torch(**item.callspec.params))]


@pytest.fixture(autouse=True)
def unwritten_outputs_are_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then fills with NaN
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def accesses(monkeypatch):
    """In the interpreter, raise IndexError where a load or store falls outside every tensor that the launch was given.

    Returns a list that gets, for each access, the tensor's size and the first element touched.
    """
    seen, given = [], []
    if GPU or not TRITON:
        return seen
    from triton.runtime import interpreter

    prepare = interpreter.GridExecutor._init_args_hst

    def record_arguments(self, args, kwargs):
        given.clear()
        for x in tensors_in([[getattr(x, "base", x) for x in args], kwargs]):  # a TMA descriptor has a base
            size = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
            given.append((x.data_ptr(), x.data_ptr() + size * x.element_size(), size, x.element_size()))
        return prepare(self, args, kwargs)

    def guard(name, mask_index):
        access = getattr(interpreter.InterpreterBuilder, name)

        def checked(self, pointers, *args, **kwargs):
            live = pointers.data[np.broadcast_to(args[mask_index].data, pointers.data.shape).astype(bool)]
            if live.size:
                first, last = int(live.min()), int(live.max())
                within = [
                    (size, (first - low) // item) for low, high, size, item in given if low <= first <= last < high
                ]
                if not within:
                    raise IndexError("out-of-bounds access")
                seen.append(within[0])
            return access(self, pointers, *args, **kwargs)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, checked)

    monkeypatch.setattr(interpreter.GridExecutor, "_init_args_hst", record_arguments)
    guard("create_masked_load", 0)
    guard("create_masked_store", 1)
    return seen
