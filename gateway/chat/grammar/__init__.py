"""Structured output: grammars that hold a reply to a JSON schema or to tool calls."""
