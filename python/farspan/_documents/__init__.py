"""Users' documents: reading them, placing them in a prompt, storing them, and finding an answer's sources."""
