"""Looking inside a model: hooks, traces of transformers, kernel test vectors and HTML reports.

This file imports nothing, since most of these modules need NumPy, Jinja or PyTorch, which are slow to import.
"""
