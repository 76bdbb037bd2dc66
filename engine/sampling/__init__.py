"""From logits to a token: penalties, the sampler, and the masks of grammars and reasoning budgets."""
