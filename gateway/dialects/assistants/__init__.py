"""OpenAI's Assistants routes: assistants, threads, messages, runs and their steps."""
