"""What scripts import from `nanovllm.utils`."""
