from torch import Tensor

from rffm_kernels.cpu import call


def prepare_patches(patches: Tensor, lengths: Tensor, remove_carrier: bool) -> Tensor:
    call("prepare_patches", patches, lengths, *patches.shape, int(remove_carrier), writes=[patches])
    return patches
