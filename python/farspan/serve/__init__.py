"""The engine behind OpenAI's HTTP API. `farspan serve` is its only public face."""
