"""A model's vocabulary: its tokens, its control tokens, and the encoding of plain text."""
