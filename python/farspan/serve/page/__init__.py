"""The web page at /, which is a client of the public API."""
