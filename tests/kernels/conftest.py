import numpy as np
import pytest
import torch

from tests.support import GPU, TRITON


@pytest.fixture(autouse=True)
def unwritten_outputs_are_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then fills with NaN
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def interpreter_checks_bounds(monkeypatch):
    """Raise IndexError where a load or store falls outside every tensor that the launch was given."""
    if GPU or not TRITON:
        return
    from triton.runtime import interpreter

    from rffm_kernels.triton import adamw

    given, listed = [], []  # extents: of this launch's arguments, and of tensors that go by address
    prepare, addresses = interpreter.GridExecutor._init_args_hst, adamw.addresses

    def extents(values):
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        sizes = [1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True)) for x in tensors]
        return [(x.data_ptr(), x.data_ptr() + size * x.element_size()) for x, size in zip(tensors, sizes, strict=True)]

    def record_arguments(self, args, kwargs):
        given[:], listed[:] = extents([*args, *kwargs.values()]) + listed, []
        return prepare(self, args, kwargs)

    def record_list(tensors):
        listed.extend(extents(tensors))
        return addresses(tensors)

    def guard(name, mask_index):
        access = getattr(interpreter.InterpreterBuilder, name)

        def checked(self, pointers, *args, **kwargs):
            live = pointers.data[np.broadcast_to(args[mask_index].data, pointers.data.shape).astype(bool)]
            if live.size:
                first, last = live.min(), live.max()
                if not any(low <= first and last < high for low, high in given):
                    raise IndexError("out-of-bounds access")
            return access(self, pointers, *args, **kwargs)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, checked)

    monkeypatch.setattr(interpreter.GridExecutor, "_init_args_hst", record_arguments)
    monkeypatch.setattr(adamw, "addresses", record_list)
    guard("create_masked_load", 0)
    guard("create_masked_store", 1)
