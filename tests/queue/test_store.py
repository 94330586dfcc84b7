import ast
import json
import re
from base64 import b64decode
from pathlib import Path

from celery import Celery

from patchkiln.queue import store
from patchkiln.queue.broker import CeleryOnRedis
from tests.cluster import create

QUEUE = Path(store.__file__).parent


def test_the_map_lists_exactly_the_keys_that_are_used():
    listed = set(re.findall(r"^    ([a-z]+)[:A-Z]* +(?:hash|stream|string|zset|list|set) ", store.__doc__, re.M))
    sources = "".join(path.read_text() for path in [*QUEUE.glob("*.py"), *QUEUE.glob("lua/*.lua")])
    assert listed == set(re.findall(r"""\bkey\(["'](\w+)["']""", sources))


def test_no_other_package_sends_commands_or_builds_keys():
    """import-linter sees who imports `redis`, but not who borrows the connection of a Store."""
    found = []
    for path in QUEUE.parent.rglob("*.py"):
        if path.parent == QUEUE:
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.search(r"\.redis$|store\.call$", ast.unparse(node)):
                found.append((path, node.lineno))
            if isinstance(node, ast.ImportFrom) and node.module == store.__name__:
                found += [(path, node.lineno) for alias in node.names if alias.name == "key"]
    assert not found


def test_our_wake_up_is_what_the_installed_celery_would_send(rig):
    queue = store.celery_queue("shop")
    rig.submit(create("x"))
    ours = json.loads(rig.redis.rpop(queue))
    with Celery(broker=rig.store.url, set_as_current=False) as app:
        app.send_task(store.WAKE_TASK, task_id=ours["headers"]["id"], queue=queue, ignore_result=True)
    theirs = json.loads(rig.redis.rpop(queue))

    assert ours.keys() == theirs.keys()
    assert (ours["content-type"], ours["content-encoding"]) == (theirs["content-type"], theirs["content-encoding"])
    # Ours leaves out what is optional: most headers, the body's base64 encoding, and the empty callbacks.
    assert ours["headers"].items() <= theirs["headers"].items()
    assert ours["properties"].keys() <= theirs["properties"].keys()
    assert ours["properties"]["delivery_info"] == theirs["properties"]["delivery_info"]
    args, kwargs, callbacks = json.loads(b64decode(theirs["body"]))
    assert json.loads(ours["body"]) == [args, kwargs, {name: value for name, value in callbacks.items() if value}]


def test_a_wake_up_that_was_taken_and_not_begun_is_put_back(rig):
    queue, app = store.celery_queue("shop"), CeleryOnRedis("worker", rig.store.url)
    rig.submit(create("x"))
    with app.connection_for_read(transport_options={"ack_emulation": False}) as connection:
        connection.SimpleQueue(queue).get(timeout=10)
        assert rig.redis.llen(queue) == 0
    assert rig.redis.llen(queue) == 1
