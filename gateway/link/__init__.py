"""The link to the scheduler, which carries open requests through outages."""
