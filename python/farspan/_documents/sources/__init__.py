"""The passages of a prompt's documents that the model attends to while it answers."""
