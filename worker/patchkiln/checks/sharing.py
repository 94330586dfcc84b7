"""Running one shard of a check in a sandbox of its own, in another slot if one is idle."""

from collections.abc import Callable

from patchkiln.checks.plan import Planned, files_of, with_earlier
from patchkiln.checks.pytest.orders import Message, Orders, Shard
from patchkiln.checks.runner import CheckRunner, Listener
from patchkiln.errors import Fault
from patchkiln.gate.assessing import CheckRun
from patchkiln.results import Model
from patchkiln.workspace.environment import Environment
from patchkiln.workspace.provision import Provisioner
from patchkiln.workspace.request import CheckRequest

TRIES_ELSEWHERE = 2


class _Order(Model):
    check: str
    shard: Shard
    environment: str  # its key


class _Answer(Model):
    message: Message | None = None
    run: CheckRun | None = None


class _Relay(Listener):
    def __init__(self, name: str, hear: Callable[[Message], None]) -> None:
        self._name, self._hear = name, hear

    def heard(self, name: str, message: Message) -> None:
        if name == self._name:
            self._hear(message)


def run_apart(
    provisioner: Provisioner,
    request: CheckRequest,
    environment: Environment,
    planned: list[Planned],
    wanted: Planned,
    hear: Callable[[Message], None],
) -> CheckRun:
    """Run one of the planned checks in a sandbox of its own, with its own services."""
    due = with_earlier(request, planned, [wanted])

    def relay(message: Message) -> None:
        if message.kind != "failed" or runner.services.are_alive:  # or else it may not be the batch's doing
            hear(message)

    with provisioner.open(request, environment, files_of(due)) as workspace:
        runner = CheckRunner(workspace, {}, _Relay(wanted.name, relay))
        runner.run(due)
    if wanted.name not in runner.runs:
        raise Fault(f"check {wanted.name} could not be run after a time-out")
    return runner.runs[wanted.name]


def run_shard(
    provisioner: Provisioner,
    request: CheckRequest,
    environment: Environment,
    planned: list[Planned],
    wanted: Planned,
    hear: Callable[[Message], None],
) -> CheckRun:
    """A shard that is lost runs again, in the end in this process."""
    assert wanted.orders and wanted.orders.shard
    order = _Order(check=wanted.name, shard=wanted.orders.shard, environment=environment.key).model_dump_json().encode()
    runs: list[CheckRun] = []

    def receive(data: bytes) -> None:
        answer = _Answer.model_validate_json(data)
        if answer.message:
            hear(answer.message)
        if answer.run:
            runs.append(answer.run)

    for _ in range(TRIES_ELSEWHERE):
        if request.other_slots and request.other_slots.run(order, receive, request.interrupt) and runs:
            return runs[-1]
    return run_apart(provisioner, request, environment, planned, wanted, hear)


def check_of(shard: bytes) -> str:
    return _Order.model_validate_json(shard).check


def serve_shard(
    provisioner: Provisioner, request: CheckRequest, planned: list[Planned], data: bytes, send: Callable[[bytes], None]
) -> None:
    """The other slot's side of `run_shard`."""
    order, environment = _Order.model_validate_json(data), provisioner.environments.describe(request)
    if environment.key != order.environment:
        raise Fault("this worker has another image or url than the one that runs the job")
    [wanted] = (one._replace(orders=Orders(shard=order.shard)) for one in planned if one.name == order.check)

    def hear(message: Message) -> None:
        send(_Answer(message=message).model_dump_json().encode())

    run = run_apart(provisioner, request, environment, planned, wanted, hear)
    send(_Answer(run=run).model_dump_json().encode())
