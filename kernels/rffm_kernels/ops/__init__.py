"""The public ops, a file each: the signature, its checks, the shapes of the outputs and the link to autograd."""
