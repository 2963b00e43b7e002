"""The CUDA back end's speed, beside peers and ceilings. `scripts/gpu-check speed` builds and runs it."""
