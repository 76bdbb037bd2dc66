"""With this folder on its PYTHONPATH, a gateway shows chat templates the same date on every day."""

import sys
from datetime import datetime

if "gateway.daemon" in sys.orig_argv:
    from gateway.chat.prompt.dates import ConversationDates

    ConversationDates.date_of = lambda *_: datetime(2025, 3, 14)
