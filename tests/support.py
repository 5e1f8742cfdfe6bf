"""What several test files share."""

import importlib.util

import torch

BACKENDS = ["reference", "cpu"] + (["triton"] if importlib.util.find_spec("triton") else [])
GPU = torch.cuda.is_available()


def device_of(backend):
    """Triton runs natively where there is a GPU, and else in its interpreter."""
    return "cuda" if GPU and backend != "cpu" else "cpu"
