"""ktserve's engine, which runs a step: weights, models, backends, expert workers and the sampler."""
