"""From settings to a model that has run one step, with its backend, workers and cache tiers."""
