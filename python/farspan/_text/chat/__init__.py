"""From a conversation to token ids, through a chat template or a built-in format."""
