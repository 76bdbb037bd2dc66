"""From a dialect's request to tokens for the scheduler, and from its tokens to events."""
