"""Replace a string in a file's bytes, or insert lines at a line number."""

import re
from bisect import bisect_left
from codecs import BOM_UTF8
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import chain, islice, repeat
from operator import ne

from patchkiln.calls import Replacement
from patchkiln.patch.errors import PatchError
from patchkiln.patch.lines import Lines, Splice, check_editable, is_utf8, with_bom_of
from patchkiln.patch.match import SearchBudget, describe_missing_text
from patchkiln.text import count

MAX_NAMED_LINES = 200
_COST_PER_MATCH = 256  # in bytes searched, where each match takes work of its own
_MAX_WORD_PAIRS = 4_000_000  # comparing two texts takes quadratic time
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_ADVICE = "Send fewer edits at a time, or write the whole file."


def replace(data: bytes, edit: Replacement, budget: SearchBudget) -> tuple[bytes, int]:
    """The new bytes, and how many places were replaced."""
    old, new = edit.old.encode(), edit.new.encode()
    if not old:
        if data.removeprefix(BOM_UTF8):
            raise PatchError("The text to replace is empty, which creates a file, but this file already exists.")
        return with_bom_of(data, new), 1
    check_editable(data, [new])
    budget.spend_on_file(data, _ADVICE)
    bom = b""
    if data.startswith(BOM_UTF8) and old != BOM_UTF8:
        # A model that was shown the BOM sends it back.
        bom, data = BOM_UTF8, data[3:]
        if old.startswith(bom) and data.startswith(old[3:].splitlines()[0]):
            old = old[3:]
        if data.startswith(old) and not old.startswith(bom):
            new = new.removeprefix(bom)

    # A model sees no difference between LF and CRLF. One that spells out a CR that the file has gets what it sent.
    literal = (b"\r" in old and old in data) or (b"\r\n" not in data and b"\r\n" not in old)
    text = data
    if not literal:
        text, old, new = (part.replace(b"\r\n", b"\n") for part in (data, old, new))
    places = _count(text, old, new, edit, budget)
    if edit.takes_line_end and not new and not old.endswith((b"\n", b"\r")) and _are_whole_lines(text, old, places):
        old += b"\n"
    budget.grow(places * (len(new) - len(old)))
    if len(text) == len(data):
        return bom + data.replace(old, new), places
    budget.spend(places * _COST_PER_MATCH, _ADVICE)
    return bom + _replace_keeping_line_ends(data, text, old, new), places


def with_the_files_quotes(data: bytes, edit: Replacement) -> Replacement | None:
    """If `old` is absent, but occurs once with typographic quotes in the place of plain ones: the edit for that.

    Some models cannot write such quotes. Those in the text that the edit leaves as it is are kept.
    """
    if edit.old.encode() in data or not re.search(rb"\xe2\x80[\x98\x99\x9c\x9d]", data) or not is_utf8(data):
        return None
    text, old, new = (part.replace("\r\n", "\n") for part in (data.decode(), edit.old, edit.new))
    if old in text:
        return None
    plain_text, plain_old = text.translate(_PLAIN_QUOTES), old.translate(_PLAIN_QUOTES)
    start = plain_text.find(plain_old)
    if start < 0 or plain_text.find(plain_old, start + 1) >= 0:
        return None
    actual = text[start : start + len(old)]
    head = [*map(ne, old, new), True].index(True)
    tail = [*map(ne, reversed(old[head:]), reversed(new[head:])), True].index(True)
    middle = _with_quotes_of(*(part[head : len(part) - tail] for part in (actual, old, new)))
    if middle is None:
        return None
    return edit.model_copy(update={"old": actual, "new": actual[:head] + middle + actual[len(actual) - tail :]})


def _with_quotes_of(actual: str, old: str, new: str) -> str | None:
    """`new`, with what it keeps of `old` spelt as in `actual`. None if they are too long to be compared."""
    if actual == old:
        return new
    actual_words, old_words, words = (re.findall(r"\w+|\W", text) for text in (actual, old, new))
    if len(old_words) * len(words) > _MAX_WORD_PAIRS:
        return None
    for in_old, in_new, size in SequenceMatcher(None, old_words, words).get_matching_blocks():
        words[in_new : in_new + size] = actual_words[in_old : in_old + size]
    # A line that only moved is in no matching block.
    moved = dict(zip(old.split("\n")[1:-1], actual.split("\n")[1:-1], strict=True))
    return "\n".join(moved.get(line, line) for line in "".join(words).split("\n"))


def insert(data: bytes, after_line: int, text: str, budget: SearchBudget) -> bytes:
    added = text.encode().replace(b"\r\n", b"\n")
    if not added:
        raise PatchError("The text to insert is empty. For an empty line, send a newline.")
    check_editable(data, [added])
    budget.spend_on_file(data, _ADVICE)
    lines = Lines(data)
    if after_line > len(lines.bare):
        raise PatchError(f"It has {count(len(lines.bare), 'line')}, so nothing can go after line {after_line}.")
    return lines.spliced([Splice(after_line, after_line, added.removesuffix(b"\n").split(b"\n"))])


def _count(text: bytes, old: bytes, new: bytes, edit: Replacement, budget: SearchBudget) -> int:
    """How many places will be replaced. Raises PatchError unless that is as many as the edit allows."""
    first = text.find(old)
    if first < 0:
        miss = describe_missing_text(Lines(text).bare, old.removesuffix(b"\n").split(b"\n"), budget)
        if new.strip() and (present := text.find(new)) >= 0 and text.find(new, present + 1) < 0:
            miss += f"\nThe new text is at {_line_numbers(text, [present])} already."
        raise PatchError(f"The text to replace was not found. {miss}\nCopy it exactly from the file as it is now.")
    if edit.all or edit.count > 1:
        starts, places = _starts(text, old, step=len(old)), text.count(old)
        if edit.count in (1, places):
            return places
        advice = f", not in {edit.count}."
    elif text.find(old, first + 1) < 0:
        return 1
    else:
        starts = _starts(text, old, step=1)  # matches that overlap leave the place just as open
        advice = ". Include enough of the text around it to pick one place, or ask for all to be replaced."
    named = list(islice(starts, MAX_NAMED_LINES + 1))
    how_many = f"more than {MAX_NAMED_LINES} places" if len(named) > MAX_NAMED_LINES else count(len(named), "place")
    where = _line_numbers(text, named[:MAX_NAMED_LINES])
    raise PatchError(f"The text to replace occurs in {how_many} ({where}){advice}")


def _starts(text: bytes, old: bytes, step: int) -> Iterator[int]:
    start = text.find(old)
    while start >= 0:
        yield start
        start = text.find(old, start + step)


def _line_numbers(text: bytes, offsets: list[int]) -> str:
    numbers, line, previous = dict[str, None](), 1, 0
    for offset in offsets:
        line, previous = line + text.count(b"\n", previous, offset), offset
        numbers[str(line)] = None
    return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def _are_whole_lines(text: bytes, old: bytes, places: int) -> bool:
    return (b"\n" + text).count(b"\n" + old) == places == text.count(old + b"\n")


def _replace_keeping_line_ends(data: bytes, text: bytes, old: bytes, new: bytes) -> bytes:
    """Replace in `data` what matches in `text`, which is `data` without the CR of each CRLF."""
    crlf_at = [found.start() - dropped for dropped, found in enumerate(re.finditer(b"\r\n", data))]  # in `text`

    def in_data(offset: int) -> int:
        return offset + bisect_left(crlf_at, offset)

    # The lines that close both strings stay as they are, which matters in a file with mixed line ends.
    old_lines, new_lines = old.split(b"\n"), new.split(b"\n")
    pairs = zip(reversed(old_lines[1:]), reversed(new_lines[1:]), strict=False)
    common = [*(ours != theirs for ours, theirs in pairs), True].index(True)
    replaced_size = len(b"\n".join(old_lines[: len(old_lines) - common]))
    *whole_lines, rest = new_lines[: len(new_lines) - common]

    parts, position, next_lf, final_lf = list[bytes](), 0, -1, data.rfind(b"\n")
    for start in _starts(text, old, step=len(old)):
        begin, end = in_data(start), in_data(start + replaced_size)
        if next_lf < end:
            next_lf = found if (found := data.find(b"\n", end)) >= 0 else len(data)
        # Each new line ends like the one that it replaces, and further ones like the line that the match ends in.
        last_lf = min(next_lf, final_lf)
        ends = chain(
            re.findall(b"\r?\n", data[begin:end]), repeat(b"\r\n" if data.endswith(b"\r", 0, last_lf) else b"\n")
        )
        parts += data[position:begin], *map(bytes.__add__, whole_lines, ends), rest
        position = end
    return b"".join([*parts, data[position:]])
