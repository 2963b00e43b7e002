"""The text layer, which `LLM`, the command line and the server share.

Each part imports only those above it:

- `tokens`: the vocabulary of a tokenizer.json or a GGUF file, and its control tokens.
- `chat`: from a conversation to token ids, through a chat template or a built-in format.
- `tokenizer`: the public `Tokenizer`, which joins those two.
- `constraints`: from a schema or a grammar to masks on tokens.
- `tools`: the readers and the grammars of tool calls. Its table of formats also serves `chat`.
- `replies`: from generated tokens to text, reasoning and tool calls.
"""
