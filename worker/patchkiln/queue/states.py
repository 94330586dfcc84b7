"""The one state table. The scripts are given it, and make no move that it does not list."""

TRANSITIONS: dict[str, dict[str, str]] = {
    "queued": {"claim": "running", "cancel": "done", "expire": "done"},
    "running": {
        "finish": "done",
        "cancel": "done",
        "give_up": "done",  # too many faults
        "release": "queued",  # a fault, a shutdown or a lost lease
        "park": "parked",
        "ask": "awaiting_approval",
        "land": "landing",
    },
    # In its branch's merge queue, behind other jobs, with no slot.
    "parked": {"wake": "queued", "cancel": "done"},
    "awaiting_approval": {"approve": "queued", "deny": "done", "cancel": "done", "expire": "done"},
    # The commit may be on the branch. Only finding out ends these two: no cancel, deadline or attempt limit does.
    "landing": {"finish": "done", "miss": "running", "release": "unconfirmed"},
    "unconfirmed": {"claim": "landing"},
    "done": {},
}

MAX_ATTEMPTS = 3
FORMAT = 1  # of job and draft records
