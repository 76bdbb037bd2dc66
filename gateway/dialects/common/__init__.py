"""The parts that several dialects' requests are made of."""
