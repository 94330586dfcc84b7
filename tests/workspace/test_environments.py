from concurrent.futures import ThreadPoolExecutor

import pytest

from patchkiln.errors import Fault
from patchkiln.workspace.environment import ends_unanswered
from patchkiln.workspace.finder import Finder
from patchkiln.workspace.provision import Provisioner

FILES = {"deps.txt": "1\n", "source.txt": "source\n"}
INSTALL = "cp deps.txt $PATCHKILN_ENV/installed"
EDIT = {"source.txt": "edited\n"}


@pytest.mark.docker
def test_setup_sees_its_files_alone_and_jobs_share_one_build(project):
    setup = [
        "mkdir -p node_modules $PATCHKILN_ENV/bin; ls -A > node_modules/seen",
        "echo 'cat node_modules/seen prepared' > $PATCHKILN_ENV/bin/tool; chmod +x $PATCHKILN_ENV/bin/tool",
    ]
    shop = project(FILES, setup_files=["deps*.txt"], setup=setup, prepare=["cp deps.txt prepared"])
    with ThreadPoolExecutor() as pool:
        logs = list(pool.map(lambda n: shop.shows({"source.txt": f"{n}\n"}, "tool"), range(3)))

    assert logs == ["deps.txt\nnode_modules\n1\n"] * 3
    assert len(shop.backend.built) == 3  # the environment, the source, and what prepare made
    assert [spec.egress for spec in shop.backend.opened] == [None] * 3


@pytest.mark.docker
@pytest.mark.extended
def test_a_bump_gets_its_own_environment_and_its_prepare_serves_no_other_job(project):
    shop = project(FILES, setup_files=["deps.txt"], setup=[INSTALL], prepare=["cp source.txt mark"])
    look = "cat $PATCHKILN_ENV/installed mark; git diff --name-only HEAD"

    assert shop.shows({"deps.txt": "2\n", "source.txt": "unlanded\n"}, look) == "2\nunlanded\ndeps.txt\nsource.txt\n"
    environment = shop.backend.opened[-1].layers[0]
    assert shop.shows({"deps.txt": "2\n"}, look) == "2\nsource\ndeps.txt\n"

    shop.land({"deps.txt": "2\n"})
    assert shop.shows({"other.txt": ""}, look) == "2\nsource\nother.txt\n"
    assert shop.backend.built.count(environment) == 1
    assert shop.backend.opened[-1].layers[0] == environment


@pytest.mark.docker
@pytest.mark.extended
def test_a_candidate_on_its_parents_environment_leaves_nothing_in_that_ones_layers(project):
    shop = project(FILES, setup_files=["deps.txt"], setup=[INSTALL], warm=["cp deps.txt warmed"])
    provisioner = Provisioner(shop.backend, Finder(shop.data_dir), shop.data_dir, background=False)
    request = shop.request({"deps.txt": "2\n"})
    with provisioner.open(request, provisioner.environments.describe(request.of_parent())) as workspace:
        assert workspace.sandbox.run([workspace.command(None, "cat deps.txt")])[0].log == "2\n"

    assert shop.shows(EDIT, "cat $PATCHKILN_ENV/installed warmed") == "1\n1\n"


@pytest.mark.docker
@pytest.mark.extended
def test_setup_is_blamed_on_the_batch_only_if_it_worked_before(project):
    shop = project({"deps.sh": "true\n"} | FILES, setup_files=["deps.sh"], setup=["sh deps.sh"])

    verdict = shop.run({"deps.sh": "echo no such version; false\n"})
    assert (verdict.reason, verdict.checks[0].log) == ("setup_failed", "no such version\n")

    with pytest.raises(Fault, match="registry did not answer") as unreachable:
        shop.run({"deps.sh": "python3 -c \"import socket; socket.create_connection(('127.0.0.1', 9))\"\n"})
    assert not unreachable.value.lasting

    shop.land({"deps.sh": "echo >> deps.sh.new; mv deps.sh.new deps.sh\n"})
    with pytest.raises(Fault, match="broken without the batch too: setup changed tracked files") as broken:
        shop.run(EDIT)
    assert broken.value.lasting


@pytest.mark.extended
def test_a_broken_prepare_does_not_block_the_batch_that_mends_it(project):
    shop = project({"prepare.sh": "echo typo; false\n"} | FILES, prepare=["sh prepare.sh"])

    with pytest.raises(Fault, match=r"(?s)broken without the batch too.*typo"):
        shop.run(EDIT)
    assert shop.run({"prepare.sh": "true\n"}).passed


@pytest.mark.extended
def test_a_prepare_that_the_batch_broke_is_its_fault(project):
    shop = project({"prepare.sh": "true\n"} | FILES, setup_files=["prepare.sh"], prepare=["sh prepare.sh"])
    verdict = shop.run({"prepare.sh": "rm source.txt\n"})

    assert verdict.reason == "setup_failed"
    assert "source.txt: deleted" in verdict.summary


@pytest.mark.docker
def test_credentials_reach_setup_alone(project):
    secret = "s3cr3t-t0ken"
    setup = [
        'printf "got ${TOKEN%-*}"; sleep 0.1; echo "-${TOKEN#*-}"',
        'echo "url=$INDEX" > $PATCHKILN_ENV/origin; mkdir -p .a/b; (seq 99999; echo $TOKEN) > .a/b/rc',
    ]
    secrets = {"TOKEN": secret, "INDEX": "https://ci:pa55word@registry.example/simple"}
    shop = project(FILES, setup=setup, setup_secrets=secrets, prepare=["env > seen"])
    log = shop.shows(EDIT, "env; cat seen $PATCHKILN_ENV/origin; tail -1 .a/b/rc")
    live = "".join(event.data["text"] for event in shop.events if event.type == "log")

    assert log.endswith("url=https://ci:xxxxxxxx@registry.example/simple\nxxxxxxxxxxxx\n")
    assert "got ***\n" in live
    assert not any(part in log + live for part in ("s3cr3t", "t0ken", "pa55word"))

    with pytest.raises(Fault) as raised:
        shop.run(EDIT, setup=["echo bad token $TOKEN; false"])
    assert "bad token ***" in str(raised.value)


@pytest.mark.docker
@pytest.mark.extended
def test_a_stand_in_that_setup_compiled_is_older_than_the_real_source(project):
    shop = project({"src/main": "source\n"}, setup=["mkdir src; echo dummy > src/main; cp src/main product"])

    assert shop.shows({"other.txt": ""}, "test src/main -nt product && cat src/main") == "source\n"


@pytest.mark.docker
@pytest.mark.extended
def test_setup_sees_what_a_requirements_file_includes(project):
    files = {"requirements.txt": "", "source.txt": ""}
    shop = project(files, setup_files=["/requirements.txt"], setup=["find . -type f | sort > $PATCHKILN_ENV/seen"])
    batch = {"requirements.txt": "-r deps/a.in\n-r ../outside\n", "deps/a.in": "--constraint=pins\n", "deps/pins": ""}

    assert shop.shows(batch, "cat $PATCHKILN_ENV/seen") == "./deps/a.in\n./deps/pins\n./requirements.txt\n"
    shop.land(batch)
    assert shop.service.changed_setup_files(shop.request({"deps/pins": "x", "source.txt": "x"})) == ["deps/pins"]


def retrying(left, name):
    state = f"Retry(total={left}, connect=None, read=None, redirect=None, status=None)"
    return f"WARNING: Retrying ({state}) after connection broken by 'Connection reset by peer': /simple/{name}/\n"


NO_MATCH = "ERROR: No matching distribution found for reqeusts\n"


@pytest.mark.parametrize(
    ("log", "unanswered"),
    [
        (retrying(4, "reqeusts") + NO_MATCH, False),
        (retrying(0, "six") + "Collecting six\n" + NO_MATCH, False),
        ("warning: spurious network error (2 tries remaining): Couldn't connect\nerror: no matching package\n", False),
        ("".join(retrying(left, "reqeusts") for left in (2, 1, 0)) + NO_MATCH, True),
        ("error: Request failed after 3 retries\n  Caused by: tcp connect error\n", True),
    ],
)
def test_a_retry_that_got_an_answer_does_not_excuse_a_misspelt_package(log, unanswered):
    assert ends_unanswered(log) == unanswered


@pytest.mark.docker
@pytest.mark.extended
def test_a_setup_that_has_stopped_working_for_everyone_is_not_blamed_on_the_batch(project):
    shop = project({"deps.txt": "1"}, setup_files=["deps.txt"], setup=['test "$RELEASE" = still-published'])
    assert shop.run({"a": ""}, setup_secrets={"RELEASE": "still-published"}).passed

    with pytest.raises(Fault, match="broken without the batch too"):
        shop.run({"deps.txt": "2"}, setup_secrets={"RELEASE": "withdrawn"})
