"""What ktserve's processes agree on: settings, messages, and a model's files, description and vocabulary."""
