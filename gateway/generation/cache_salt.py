"""Keeps the cached prefixes of one key's name from every other's, since a cache hit tells what someone has sent."""

import json

_OURS = "\0"  # starts each salt that is made here, and no salt that is passed on as the client gave it


def salt_for(key_name: str, client_salt: str) -> str:
    """Different pairs give different salts. With no name the client's is kept, and so are its pages on disk."""
    if not key_name and not client_salt.startswith(_OURS):
        return client_salt
    return _OURS + json.dumps([key_name, client_salt])
