"""The error that a user can act on."""


class UserError(Exception):
    """A fault in the user's flags, files or machine. It is shown as one message, without a traceback."""


class PermanentError(UserError):
    """A restart would only repeat a download or conversion that cannot succeed, so systemd is told not to try."""
