"""What every route shares: reading a body, and answering for as long as the client is there."""
