"""What PyTorch gets from the GPU's tensor cores and memory, on random data. A copy's bytes count twice."""

import torch

from bench.gpu.timing import Figure, Place

PRODUCT, COPY = "bfloat16 matrix product", "copy"


def measure(place: Place) -> list[Figure]:
    side, count = (64, 2**16) if place.simulated else (8192, 2**29)
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=place.device)
    source = torch.randn(count, dtype=torch.bfloat16, device=place.device)
    product, copy = left @ right.T, source.clone()
    return [
        Figure(PRODUCT, place.seconds(lambda: torch.mm(left, right.T, out=product)), 2 * side**3),
        Figure(COPY, place.seconds(lambda: copy.copy_(source)), 2 * source.nbytes, "TB/s"),
    ]
