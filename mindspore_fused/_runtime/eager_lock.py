"""Makes eager calls from several threads take turns.

Two threads that run one eager op at once can get each other's data from MindSpore's op cache.
"""

from __future__ import annotations

import os
import threading

lock = threading.RLock()


def _renew() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)  # Its holder may not exist in the child.
