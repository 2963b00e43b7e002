"""From generated tokens to text, and from that text to reasoning, content and tool calls."""
