"""The kernels suite. Only `cases` and `results` are for the parent process: the rest imports PyTorch."""
