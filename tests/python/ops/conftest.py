import on_gpu
import pytest
import torch

if on_gpu.ENABLED:
    on_gpu.divert_kernels()


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """On a busy machine, PyTorch's threads make its many small calls several times slower."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
