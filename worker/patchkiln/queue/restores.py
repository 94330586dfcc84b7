"""The jobs that await approval, and may have landed before Redis was restored. The rules are in lua/restores.lua."""

from patchkiln.queue.store import Store


def approvals_in_doubt(store: Store) -> list[str]:
    return list(store.call("approvals_in_doubt")[0]["ids"])  # Lua sends an empty list as an object


def note_look(store: Store, job_id: str, *, has_landed: bool) -> None:
    store.call("looked", id=job_id, has_landed=has_landed)
