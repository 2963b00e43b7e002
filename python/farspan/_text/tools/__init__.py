"""Tool calls: the formats in which models write them, their readers and their grammars."""
