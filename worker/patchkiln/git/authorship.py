"""Whether a branch holds anything that a person did, which must be known before it is replaced or removed."""

from collections.abc import Iterable

from patchkiln.git.commit import COMMITTER, TRAILER, parse_identity, parse_message
from patchkiln.git.merging import MergeConflict, merged_files
from patchkiln.git.objects import Objects
from patchkiln.git.process import as_lines
from patchkiln.git.trees import compare
from patchkiln.text import clip, plain


def others_work(objects: Objects, tip: str, keep: Iterable[str], committer: tuple[str, str] | None) -> str | None:
    """Describes the newest commit that is neither ours nor a clean merge, of those that `tip` has and `keep` lack.

    A clean merge, as a forge's "Update branch" makes, holds no work of its own. What it brought in is judged too.
    """
    for commit in _beyond(objects, tip, keep):
        parents = objects.parents(commit)
        if len(parents) == 2 and not _is_clean_merge(objects, commit):
            return f"{_describe(objects, commit)}, a merge with changes of its own"
        if len(parents) != 2 and not _is_ours(objects, commit, committer):
            return f"{_describe(objects, commit)}, which Patchkiln did not make"
    return None


def holds_only_our_work(objects: Objects, tip: str, keep: Iterable[str], committer: tuple[str, str] | None) -> bool:
    """Whether we made the tip, and every commit that it has and `keep` lack. Here no merge is excused."""
    if not _is_ours(objects, tip, committer):
        return False
    return all(_is_ours(objects, commit, committer) for commit in _beyond(objects, tip, keep))


def _beyond(objects: Objects, tip: str, keep: Iterable[str]) -> list[str]:
    revisions = as_lines([tip, *(f"^{commit}" for commit in keep)])
    return objects.cache.git("rev-list", "--topo-order", "--stdin", input=revisions).decode().split()


def _is_ours(objects: Objects, commit: str, committer: tuple[str, str] | None) -> bool:
    data, parents = objects.read("commit", commit), objects.parents(commit)
    who = parse_identity(data, "committer")
    if len(parents) != 1 or f"\n{TRAILER}: " not in f"\n{parse_message(data)}":
        return False
    if who[:2] == COMMITTER:
        return True
    # The operator's committer may be an account that people or scripts use too, and amending a commit keeps its
    # trailer. But amending also changes the committer's time, which in our commits follows from the other two.
    below = parse_identity(objects.read("commit", parents[0]), "committer")
    return who[:2] == committer and who.time == max(parse_identity(data, "author").time, below.time)


def _is_clean_merge(objects: Objects, commit: str) -> bool:
    """Whether the two parents merge to the same tree with nobody's help. With several merge bases, from each."""
    tree, (first, second) = objects.commit(commit)
    files, bases = compare(objects, objects.commit(first).tree, tree), objects.merge_bases(first, second)
    try:
        return bool(bases) and all(merged_files(objects, base, second, first) == files for base in bases)
    except MergeConflict:
        return False


def _describe(objects: Objects, commit: str) -> str:
    data = objects.read("commit", commit)
    subject, name = parse_message(data).strip().partition("\n")[0], parse_identity(data, "committer").name
    return f'commit {commit[:12]} ("{clip(plain(subject), 72)}", committed by {clip(plain(name), 50)})'
