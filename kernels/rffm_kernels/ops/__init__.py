"""The public ops. Each has its signature, its checks, the shapes of the outputs and the link to autograd."""
