"""How large a batch may be."""

from patchkiln.errors import RequestTooLarge

MAX_REQUEST_BYTES = 128 << 20
MAX_OPERATIONS = 20_000


def check_bytes(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RequestTooLarge(f"The batch is larger than the limit of {MAX_REQUEST_BYTES >> 20} MiB.")


def check_operations(count: int) -> None:
    if count > MAX_OPERATIONS:
        raise RequestTooLarge(f"The batch has more than the limit of {MAX_OPERATIONS:,} operations.")


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() or len(text) > MAX_REQUEST_BYTES else len(text.encode(errors="replace"))
