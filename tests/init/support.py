from patchkiln.config.policy import parse_policy
from patchkiln.init import propose


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(text.encode())
    return folder


def proposed(folder, files):
    return parse_policy(propose(write(folder, files)).encode())
