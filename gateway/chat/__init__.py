"""What differs between model families in a chat: templates, reasoning, tool calls and their grammars."""
