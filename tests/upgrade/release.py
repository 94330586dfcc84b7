"""Have an earlier release's `patchkiln up` store jobs, a draft and a token, and dump what its Redis then holds.

0.1.0.json was made in this way, and must never be made by a later release:

    mkdir /tmp/old && git archive 65b3903 | tar -x -C /tmp/old
    python -m tests.upgrade.release /tmp/old > tests/upgrade/0.1.0.json
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import closing
from pathlib import Path

import redis

from patchkiln.workspace.backends import make_backend
from tests.cluster import PATCHKILN, sandbox_kind, toml
from tests.server.support import up
from tests.support import RedisServer, make_repo

FILES = {"a.txt": "a\n", "patchkiln.toml": '[checks.test]\nrun = "echo checked; test ! -e bad"\n'}
CENTURY = 100 * 365 * 86400  # so that no deadline in the dump passes


def store_with(source, repo, *args):
    """Gives what that release said of the things that it stored, and the folder that holds them."""
    old = {"PYTHONPATH": f"{source}/worker:{source}/sandbox"}

    def run(*command):
        return subprocess.check_output(command, env=os.environ | old, text=True)

    def client(step, url):
        return json.loads(run(sys.executable, "-P", Path(__file__).with_name("old_client.py"), source, step, url))

    with up(repo, *args, stop=signal.SIGINT, **old) as (_, said):
        folder = Path(said.rpartition("are kept in ")[2].strip())
        stored = client("with_a_worker", tomllib.loads((folder / "redis.toml").read_text())["redis_url"])
        rights = ["--right", "read", "--right", "submit", "--right", "approve"]
        scope = ["--repo", "shop", "--branch", "agent/*", "--config", folder / "redis.toml"]
        stored["token"] = run(*PATCHKILN, "token", "create", "ann", *rights, *scope).strip()
    server = RedisServer(folder).start()
    try:
        return stored | client("with_no_worker", server.url), folder
    finally:
        server.kill()


def operators_file(repo):
    settings = dict.fromkeys(("queue_timeout", "approval_ttl", "result_ttl"), CENTURY)
    repos = {"shop": {"url": repo, "branches": ["agent/*"]}}
    path = repo.parent / "kiln.toml"
    path.write_text(toml({"sandbox": sandbox_kind(), "concurrency": 1, "pool_size": 0, "repos": repos, **settings}))
    return path


def remove_layers(repo):
    with closing(make_backend(sandbox_kind(), repo.parent / "cache/patchkiln")) as backend:
        backend.sweep(0)


def _commands(server):
    """The commands that make every key again, but for the list of workers, which names their host."""
    client = redis.Redis.from_url(server.url, decode_responses=True, encoding="latin-1")  # a character for a byte
    for name in sorted(set(client.keys()) - {"patchkiln:workers"}):
        match client.type(name):
            case "string":
                yield ["SET", name, client.get(name)]
            case "hash":
                yield from (["HSET", name, *field] for field in sorted(client.hgetall(name).items()))
            case "zset":
                yield from (["ZADD", name, score, one] for one, score in client.zrange(name, 0, -1, withscores=True))
            case "set":
                yield ["SADD", name, *sorted(client.smembers(name))]
            case "list":
                yield ["RPUSH", name, *client.lrange(name, 0, -1)]
            case "stream":
                yield from (["XADD", name, at, *sum(fields.items(), ())] for at, fields in client.xrange(name))
                for group in client.xinfo_groups(name):
                    yield ["XGROUP", "CREATE", name, group["name"], group["last-delivered-id"], "MKSTREAM"]
        if (left := client.pttl(name)) > 0:
            yield ["PEXPIRE", name, left]


def main(source):
    with tempfile.TemporaryDirectory() as top:
        repo = make_repo(Path(top, "shop"), FILES, bare=False)
        stored, folder = store_with(source, repo, "--config", operators_file(repo))
        remove_layers(repo)
        server = RedisServer(folder).start()
        try:
            commands = ",\n".join(map(json.dumps, _commands(server)))
        finally:
            server.kill()
    print(f'{{"stored": {json.dumps(stored)},\n"commands": [\n{commands}\n]}}')


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
