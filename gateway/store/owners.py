"""Whose a row is. A key sees the rows of its name, and those that were stored before rows had owners."""

EVERYONE = "*"  # as the migration to version 2 spells it

# A condition on a row. Its one parameter is the result of `owner_named`.
IS_VISIBLE = f"owner IN (?, '{EVERYONE}')"


def owner_named(key_name: str) -> str:
    """The prefix keeps any name from spelling `EVERYONE`."""
    return f"name:{key_name}"
