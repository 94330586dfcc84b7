"""Apply a unified diff: decide which file each section is for, and where each of its hunks goes.

`git apply` would guess at both. It strips one prefix from all names or from none, puts a hunk at the nearest of several
matches, and puts one with no context at the end of the file. Here, what could go in two places is refused.
"""

import hashlib
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import groupby, islice
from operator import ne
from typing import NamedTuple

from patchkiln.patch.errors import PatchError, abridged, one_line, quote
from patchkiln.patch.lines import Lines, Splice, is_utf8
from patchkiln.patch.match import Matcher, MatchLevel, SearchBudget, describe_miss, show_difference
from patchkiln.patch.paths import PathCleaner
from patchkiln.patch.place import line_numbers
from patchkiln.patch.staging import Form, StagedTree
from patchkiln.patch.storing import IN_LFS, LFS_POINTER, Git
from patchkiln.patch.unified_parse import DiffHunk, DiffSection, parse_diff
from patchkiln.tree import EXECUTABLE, FOLDER, LINK, REGULAR, File

_MODES = {"100644": REGULAR, "100664": REGULAR, "100755": EXECUTABLE, "120000": LINK}
# What people add to the name of a copy. Any other ending may be a model's rename, as from x.js to x.jsx.
_COPY_ENDING = r"~|[._-](?:orig|original|old|bak|backup|new|fixed|patched|modified|tmp)"


class _Target(NamedTuple):
    section: DiffSection
    old: str
    new: str  # another path only for a rename or a copy


class _Result(NamedTuple):
    file: File | None  # None: it is deleted
    form: Form | None = None
    notes: tuple[str, ...] = ()


class DiffApplier:
    def __init__(self, staged: StagedTree, paths: PathCleaner, budget: SearchBudget, git: Git) -> None:
        self._staged, self._paths, self._budget, self._git = staged, paths, budget, git

    def apply(self, diff: bytes) -> tuple[list[str], list[str]]:
        """Stage the diff. Gives the paths that it names, and what the call's output says about each."""
        named: dict[str, None] = {}
        said = []
        for sections in parse_diff(diff):
            prefixes = _prefixes(sections)
            targets = [self._target(section, prefixes) for section in sections]
            named |= dict.fromkeys(path for _, *paths in targets for path in paths)
            try:
                said += self._apply_commit(targets)
            except PatchError as error:
                raise PatchError(str(error), list(named)) from None
        return list(named), said

    # Which file a section is for.

    def _target(self, section: DiffSection, prefixes: set[str]) -> _Target:
        for verb in ("rename", "copy"):
            if {f"{verb} from", f"{verb} to"} <= section.details.keys():  # these never have prefixes
                old_path, new_path = (self._paths.file(section.details[f"{verb} {side}"]) for side in ("from", "to"))
                return _Target(section, old_path, new_path)
        old, new = section.old_name, section.new_name
        if old is not None and new is not None:
            name = self._of_two_names(old, new, section)
        elif name := old or new or "":
            name = self._of_one_name(name, prefixes, section)
        else:
            raise PatchError("A section of the diff does not say which file it is for. Give it `---` and `+++` lines.")
        path = self._paths.file(name)
        return _Target(section, path, path)

    def _of_two_names(self, old: str, new: str, section: DiffSection) -> str:
        if old == new:
            return old
        (old_top, _, old_rest), (new_top, _, new_rest) = old.partition("/"), new.partition("/")
        if (old_top, new_top) == ("a", "b"):
            old, new = self._without_prefix(old, section), self._without_prefix(new, section)
        elif old_rest == new_rest != "" and not (self._exists(old) or self._exists(new)):
            return old_rest  # as in `diff -ru before after`
        elif old == f"a/{new}" or new == f"b/{old}":
            return min(old, new, key=len)
        if old == new:
            return old
        # One of them may be a copy that is not in the repository: `x.orig x`, `x x.new`, or `/tmp/x x`.
        shorter, longer = sorted((old, new), key=len)
        present = [name for name in (shorter, longer) if self._exists(name)]
        is_backup = longer.startswith(shorter) and re.fullmatch(_COPY_ENDING, longer[len(shorter) :])
        if present and (is_backup or None in map(self._paths.below_root, (old, new))):
            return present[0]
        if present == [new] and not (old_rest == new_rest and self._exists(new_rest)):
            return new
        if is_backup:
            return shorter
        raise PatchError(
            f"The diff's `---` and `+++` lines name two files, {quote(old)} and {quote(new)}. Name the same file in "
            "both. To move a file, use `diff --git` with `rename from` and `rename to` lines."
        )

    def _of_one_name(self, name: str, prefixes: set[str], section: DiffSection) -> str:
        """The other name is /dev/null, so only the tree and the other sections can tell a prefix from a folder."""
        top, slash, _ = name.partition("/")
        if not slash or top not in {"a", "b", *prefixes} - {""}:
            return name
        short, entry = self._without_prefix(name, section), self._staged.entry(top)
        if not entry or entry.mode != FOLDER:
            return short
        if section.deletes and self._exists(name) != self._exists(short):
            return name if self._exists(name) else short
        if prefixes == {""}:
            return name
        if top in prefixes and "" not in prefixes:
            return short
        raise PatchError(
            f"{quote(name)} could mean {quote(short)} too, since the repository has a folder {quote(top)}. Start the "
            "section with `diff --git a/PATH b/PATH`."
        )

    def _without_prefix(self, name: str, section: DiffSection) -> str:
        rest = name.partition("/")[2]
        top, _, below_top = rest.partition("/")
        # `git diff --no-index /x/old /x/new` drops the first slash of an absolute path.
        below_root = self._paths.below_root(f"/{rest}")
        if not below_root or self._staged.entry(top):
            return rest
        # Under a root with one name, such as /app, `b/app/x` may as well be the first file of a new folder `app`.
        if below_root != below_top or not (section.creates or section.creates_if_only_added):
            return below_root
        if "index" in section.details or section.creates_if_only_added:  # git or diff wrote it, not a model
            return rest
        raise PatchError(
            f"{quote(name)} could mean {quote(rest)} or {quote(below_root)}, since the repository is at "
            f"{quote(f'/{top}')}. Name the file without a prefix."
        )

    def _exists(self, name: str) -> bool:
        try:
            return self._staged.mode(self._paths.file(name)) is not None
        except PatchError:
            return False

    # What becomes of the files.

    def _apply_commit(self, targets: list[_Target]) -> list[str]:
        """Git's sections are in no useful order: files may swap names, and a file may give way to a folder.

        So renames and copies read the tree as it was, and all that goes is removed before anything is written.
        """
        staged = self._staged
        results: dict[str, _Result] = {}
        sources: dict[str, str] = {}  # for each path that must be free, where its file came from
        leaving, said = set[str](), []
        for section, old, new in targets:
            try:
                earlier = results.get(old) if old == new else None
                result = self._patched(section, old, earlier.file if earlier else self._file(old, section))
                if old != new and "rename from" in section.details:
                    leaving.add(old)
                if result.file is None:
                    leaving.add(old)
                    results.pop(old, None)
                elif new in results and (old != new or section.creates):
                    raise PatchError("It already exists.")
                else:
                    results[new] = result
            except PatchError as error:
                raise PatchError(f"{one_line(old)}: {error}") from None
            if old != new or section.creates:
                sources[new] = staged.sources.get(old, old)
            said.append("\n".join([_summary(section, old, new, result.file), *result.notes]))
        for path in leaving:
            if staged.mode(path) is not None:
                staged.remove(path)
        for path, (file, form, _) in results.items():
            assert file
            try:
                staged.check_spelling(path)
                if staged.mode(path) is not None and path in sources:
                    raise PatchError("It already exists.")
                if path in leaving and path not in sources:
                    raise PatchError("The diff both changes it and renames it, in separate sections.")
            except PatchError as error:
                raise PatchError(f"{one_line(path)}: {error}") from None
            staged.put(path, file, form)
            if sources.get(path, path) != path:
                staged.sources[path] = sources[path]
        return said

    def _file(self, path: str, section: DiffSection) -> File | None:
        # `diff -N` marks a new file only by its lack of lines.
        only_adds = [hunk.old_start == 0 and not hunk.side(b"+") for hunk in section.hunks] == [True]
        if section.creates or (only_adds and self._staged.mode(path) is None):
            return None
        if only_adds and section.creates_if_only_added:
            raise PatchError("It already exists.")
        return File(self._staged.existing(path), self._staged.read(path))

    def _patched(self, section: DiffSection, path: str, before: File | None) -> _Result:
        modes = [mode for key, mode in section.details.items() if key.endswith("mode")]
        modes = [*section.details.get("index", "").split()[1:], *modes]
        if unknown := [mode for mode in modes if mode not in _MODES]:
            raise PatchError(
                "It is a submodule, which a patch cannot change."
                if "160000" in unknown
                else "Its mode is not one that git stores."
            )
        wanted = section.details.get("new mode") or section.details.get("new file mode")
        mode = _MODES[wanted] if wanted else before.mode if before else self._staged.mode_for_new(path)
        data, notes = before.data if before else b"", list[str]()
        form: Form | None = None
        if before and (section.hunks or wanted) and (before.mode == LINK) != ("120000" in modes):
            raise PatchError(
                f"It is {'a link, and not a file' if before.mode == LINK else 'not a link'}, unlike in the diff."
            )
        if not (section.hunks or section.binary or section.details or section.deletes):
            raise PatchError("The diff has no hunks for it.")

        if section.binary:
            index = f"index {section.details.get('index', '')}\n".encode(errors="replace")
            data = self._git.apply_binary(index + section.binary, data if before else None)
            self._budget.grow(len(data))
            form = None if before or (is_utf8(data) and b"\0" not in data) else "bytes"
        elif section.hunks:
            if data and not all(hunk.side(b"+") for hunk in section.hunks) and not _is_version(data, section):
                raise PatchError(
                    "The diff was made from another version of it, so a hunk with no context cannot be placed. Send "
                    "a diff with context."
                )
            # A blob with a `working-tree-encoding` is UTF-8, so a diff that is not was made from a checked-out file.
            is_encoded = not all(is_utf8(line) for hunk in section.hunks for line in hunk.lines)
            if is_encoded and self._git.having(self._staged, [path], "working-tree-encoding"):
                data, form = self._git.check_out(self._staged, {path: data})[path], "bytes"
            try:
                data, notes = _apply_hunks(data, section.hunks, self._budget)
            except PatchError:
                if data.startswith(LFS_POINTER):
                    raise PatchError(IN_LFS) from None
                raise
        if section.deletes and data:
            raise PatchError("The diff deletes it, but does not remove all of its lines. It may have changed since.")
        if section.deletes or (section.deletes_if_emptied and not data):
            return _Result(None)
        return _Result(File(mode, data), form or (None if before else "text"), tuple(notes))


def _is_version(data: bytes, section: DiffSection) -> bool:
    """Whether it is the blob that the section's `index` line names, if it has one."""
    start = section.details.get("index", "").partition("..")[0]
    blob = b"blob %d\0%s" % (len(data), data)
    return any(hashlib.new(name, blob).hexdigest().startswith(start) for name in ("sha1", "sha256"))


def _prefixes(sections: list[DiffSection]) -> set[str]:
    """The prefixes of the sections that have two names, with "" for a section whose names have none."""
    found: set[str] = set()
    for section in sections:
        if section.old_name and section.new_name:
            old, new = section.old_name.partition("/"), section.new_name.partition("/")
            if old == new:
                found.add("")
            elif old[2] == new[2] != "":
                found |= {old[0], new[0]}
    return found


def _summary(section: DiffSection, old: str, new: str, file: File | None) -> str:
    if old != new:
        return f"{'Moved' if 'rename from' in section.details else 'Copied'} {one_line(old)} to {one_line(new)}."
    return f"{'Deleted' if file is None else 'Created' if section.creates else 'Updated'} {one_line(old)}."


# Where a hunk goes.


def _apply_hunks(data: bytes, hunks: list[DiffHunk], budget: SearchBudget) -> tuple[bytes, list[str]]:
    budget.spend_on_file(data, "Send all the hunks for one file in one section.")
    text = Lines(data, bom_is_text=any(line.startswith(BOM_UTF8, 1) for hunk in hunks for line in hunk.lines))
    as_written = (text.text.removesuffix(b"\n").split(b"\n")) if text.text else []
    # A real diff spells out each CR. One by a model, or of a checkout with other line ends, may differ in that alone.
    has_cr = text.has_cr or any(line.endswith(b"\r") for hunk in hunks for line in hunk.lines)
    try:
        positions, notes = _place(hunks, as_written, budget)
        line_ends_differ = False
    except PatchError:
        if not has_cr:
            raise
        for hunk in hunks:
            hunk.lines = [line.removesuffix(b"\r") for line in hunk.lines]
        positions, notes = _place(hunks, text.bare, budget)
        notes.insert(0, "The diff's line ends are not the file's, which were kept.")
        line_ends_differ = True

    final_newline = None  # as in the file
    for hunk, position in zip(hunks, positions, strict=True):
        if hunk.unterminated:
            if position + len(hunk.side(b"+")) != len(as_written):
                raise PatchError(f"The hunk {quote(hunk.header)} has `\\ No newline`, but the file goes on after it.")
            final_newline = not hunk.unterminated.strip(b"-")
    result = text.spliced(_splices(hunks, positions), ends_as_sent=not line_ends_differ, final_newline=final_newline)
    return result, abridged(notes, "notes of this kind")


def _place(hunks: list[DiffHunk], lines: list[bytes], budget: SearchBudget) -> tuple[list[int], list[str]]:
    """Each hunk's position: where its `@@` line says, or as far from there as the hunk before, or its only match."""
    sides = [hunk.side(b"+") for hunk in hunks]
    matcher = Matcher(lines, (line for old in sides for line in old), budget)
    positions, notes, shift, growth, any_shifted = [], [], 0, 0, False
    for hunk, old in zip(hunks, sides, strict=True):
        stated = [] if hunk.old_start is None else sorted({hunk.old_start, max(hunk.old_start + shift, 0)})
        if not old:
            fitting = [_insertion_point(hunk, len(lines), growth)]
        else:
            fitting = [position for position in stated if lines[position : position + len(old)] == old]
            fitting = fitting or list(islice(matcher.index(MatchLevel.EXACT).find_all(old, 0), 11))
        if not fitting:
            raise PatchError(f"The hunk {quote(hunk.header)} does not match the file. {_miss(matcher, old, stated)}")
        if fitting[1:]:
            raise PatchError(
                f"The hunk {quote(hunk.header)} matches at {line_numbers(fitting)}, and its `@@` line does not say "
                "which is meant. Correct its line numbers, or give it more context."
            )
        positions.append(fitting[0])
        growth += len(hunk.side(b"-")) - len(old)
        shift = shift if hunk.old_start is None else fitting[0] - hunk.old_start
        any_shifted |= bool(shift)
        if lines and (shift or hunk.recounted or hunk.old_start is None or not old):
            recounted = " was recounted, and" * hunk.recounted
            notes.append(f"The hunk {quote(hunk.header)}{recounted} went to {line_numbers(fitting)}.")
    if any_shifted and not all(sides):
        raise PatchError(
            f"The hunk {quote(hunks[sides.index([])].header)} has no context, and other hunks show that the diff's "
            "line numbers are not the file's. Give it some lines of context."
        )
    return positions, notes


def _insertion_point(hunk: DiffHunk, total: int, growth: int) -> int:
    """Only its numbers can place a hunk with no old side, so they must agree with each other."""
    if not total:
        return 0
    if (
        (start := hunk.old_start) is None
        or hunk.old_count
        or start > total
        or hunk.new_start not in (start, start + growth)
    ):
        raise PatchError(
            f"The hunk {quote(hunk.header)} has no context, and its `@@` line does not name one place among the "
            f"file's {total} lines. Give it some lines of context."
        )
    return start


def _miss(matcher: Matcher, old: list[bytes], stated: list[int]) -> str:
    if loose := matcher.find(old, 0):
        position, level = loose
        agreeing = [*map(ne, old, matcher.lines[position:])].index(True)
        difference = show_difference(matcher.lines, old, position, agreeing, "the hunk")
        return f"It matches only when ignoring {level.ignored}. {difference}"
    return describe_miss(matcher, old, stated[0] if stated else 0)


def _splices(hunks: list[DiffHunk], positions: list[int]) -> Iterator[Splice]:
    previous_stop = 0
    for position, hunk in sorted(zip(positions, hunks, strict=True), key=lambda placed: placed[0]):
        for is_context, group in groupby(hunk.lines, lambda line: line.startswith(b" ")):
            lines = list(group)
            added = [line[1:] for line in lines if line.startswith(b"+")]
            start, position = position, position + len(lines) - len(added)
            if is_context:
                continue
            if start < previous_stop:
                raise PatchError(f"The hunk {quote(hunk.header)} overlaps another. Merge them.")
            previous_stop = position
            yield Splice(start, position, added)
