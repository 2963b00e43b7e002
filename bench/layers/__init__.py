"""DeepSeek's layers at their real shapes, after a deep cache."""
