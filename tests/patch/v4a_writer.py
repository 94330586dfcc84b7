"""Write the V4A operations that turn one set of files into another, as a careful model would."""

import difflib


def write_diff(old: str, new: str) -> str:
    """Hunks for two texts that end in LF, with as much context as it takes for each to match in one place."""
    before, after = old.split("\n")[:-1], new.split("\n")[:-1]
    context = 3
    while True:
        groups = list(difflib.SequenceMatcher(None, before, after, autojunk=False).get_grouped_opcodes(context))
        if all(_is_unique(before[group[0][1] : group[-1][2]], before) for group in groups):
            break
        context *= 2
    lines = []
    for group in groups:
        lines.append("@@")
        for kind, old_start, old_stop, new_start, new_stop in group:
            lines += [(" " if kind == "equal" else "-") + line for line in before[old_start:old_stop]]
            lines += ["+" + line for line in after[new_start:new_stop] if kind != "equal"]
    return "".join(line + "\n" for line in lines)


def write_batch(old: dict[str, bytes], new: dict[str, bytes]) -> list[dict]:
    """Raises ValueError for a new file that V4A cannot express: binary, CRLF, or without a final newline."""
    operations = [{"type": "delete_file", "path": path} for path in old if path not in new]
    for path, data in new.items():
        if data == old.get(path):
            continue
        if not _is_plain(data):
            raise ValueError(f"V4A cannot write {path}")
        if path in old and _is_plain(old[path]):
            diff = write_diff(old[path].decode(), data.decode())
            operations.append({"type": "update_file", "path": path, "diff": diff})
            continue
        if path in old:
            operations.append({"type": "delete_file", "path": path})
        diff = "".join(f"+{line}\n" for line in data.decode().split("\n"))
        operations.append({"type": "create_file", "path": path, "diff": diff})
    return operations


def _is_unique(block, lines):
    starts = (index for index, line in enumerate(lines) if line == block[0])
    return block == lines or sum(lines[start : start + len(block)] == block for start in starts) == 1


def _is_plain(data):
    return data[-1:] in (b"", b"\n") and b"\0" not in data and b"\r\n" not in data
