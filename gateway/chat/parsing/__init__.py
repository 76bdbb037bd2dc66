"""From the model's text to reasoning, content and tool calls, as it streams."""
