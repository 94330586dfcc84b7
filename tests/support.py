"""Real git repositories and a real Redis, for tests."""

import os
import shutil
import socket
import subprocess
import time

import redis

GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_AUTHOR_NAME": "Test",
    "GIT_AUTHOR_EMAIL": "test@example.com",
    "GIT_COMMITTER_NAME": "Test",
    "GIT_COMMITTER_EMAIL": "test@example.com",
}


def git(repo, *args, data=None):
    done = subprocess.run(["git", "-C", repo, *args], input=data, capture_output=True, env=os.environ | GIT_ENV)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode(errors="surrogateescape").strip()


def commit_files(repo, files, branch="main", message="Change files"):
    """Commit as a person would. A value is text, bytes, (mode, content), or None to delete."""
    stream = [f"commit refs/heads/{branch}\ncommitter Test <test@example.com> 1700000000 +0000\n".encode()]
    stream.append(b"data %d\n%s\n" % (len(message.encode()), message.encode()))
    if git(repo, "for-each-ref", f"refs/heads/{branch}"):
        stream.append(f"from refs/heads/{branch}^0\n".encode())
    for path, value in files.items():
        if value is None:
            stream.append(b"D %s\n" % os.fsencode(path))
            continue
        mode, content = value if isinstance(value, tuple) else (0o100644, value)
        content = content.encode() if isinstance(content, str) else content
        stream.append(b"M %o inline %s\ndata %d\n%s\n" % (mode, os.fsencode(path), len(content), content))
    git(repo, "fast-import", "--quiet", data=b"".join(stream))
    return git(repo, "rev-parse", branch)


def make_repo(path, files, *init_options, bare=True):
    """A repository with one commit on `main`."""
    path.mkdir(parents=True, exist_ok=True)
    git(path, "init", "-q", "-b", "main", *(["--bare"] if bare else []), *init_options)
    commit_files(path, files, message="Start")
    if not bare:
        git(path, "reset", "-q", "--hard")
    return path


def until(condition, timeout=60):
    """Wait for something that has no event to wait on, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RedisServer:
    """An append-only Redis on loopback that can be killed and started again."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder, "--save", ""]
        durable = ["--appendonly", "yes", "--appendfsync", "always"]
        self.process = subprocess.Popen(["redis-server", *options, *durable], stdout=subprocess.DEVNULL)
        until(self._answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def back_up(self):
        """Take a dump. Gives a function that kills Redis, and starts it on that dump."""
        self.client.save()
        dump, folder = (self.folder / "dump.rdb").read_bytes(), self.folder / "appendonlydir"

        def restore():
            self.kill()
            shutil.rmtree(folder)
            folder.mkdir()
            (folder / "appendonly.aof.1.base.rdb").write_bytes(dump)
            (folder / "appendonly.aof.manifest").write_text("file appendonly.aof.1.base.rdb seq 1 type b\n")
            self.start()

        return restore

    def _answers(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
