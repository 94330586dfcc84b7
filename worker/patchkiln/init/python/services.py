"""What an application's tests need around them: system libraries, a database, and the variables of its settings."""

import ast
import posixpath
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from patchkiln.config.policy import Service
from patchkiln.helpers.python.files import table
from patchkiln.init.project import Project
from patchkiln.init.proposal import Proposal
from patchkiln.init.python.habits import Habits, Job
from patchkiln.init.python.runners import find_managers

# Packages that are compiled against a library, or that load one.
_LIBRARIES = {
    "mysqlclient": ["libmariadb-dev"],
    "psycopg": ["libpq-dev"],
    "psycopg-c": ["libpq-dev"],
    "psycopg2": ["libpq-dev"],
    "pycairo": ["libcairo2-dev"],
    "cairosvg": ["libcairo2"],
    "pygraphviz": ["libgraphviz-dev"],
    "pyodbc": ["unixodbc"],
    "python-ldap": ["libldap-dev", "libsasl2-dev"],
    "python-magic": ["libmagic1t64"],
    "weasyprint": ["libpango-1.0-0", "libpangoft2-1.0-0", "libharfbuzz-subset0"],
}
# Any other such file may hold real secrets, and the policy is committed.
_EXAMPLES = tuple(
    f"/{name}" for kind in ("example", "sample", "template", "dist") for name in (f"*env[._-]{kind}", f"{kind}.env")
)
_READS_A_VARIABLE = re.compile(r"(os\.)?(environ\.get|getenv)|(env|config)(\.\w+)?")
_OF_POSTGRES = r"\w*(?:DB|DATABASE|POSTGRES|POSTGRESQL|PG|SQL)_?"
_URL = re.compile(
    r"((?:postgres(?:ql)?|psql|postgis|redis)(?:\+\w+)?)://(?:([\w.-]*)(:[^@/\s]*)?@)?([\w.-]*)(?::\d+)?(/[\w.-]*)?"
)
_OTHER_SERVER = re.compile(r"(mysql|mariadb|mongodb|amqp|mssql|oracle)[\w+]*://")
_IN_SETTINGS = r"""["']{}["']\s*:\s*["']([\w.-]+)["']"""


class Variable(NamedTuple):
    name: str
    default: str | None  # None also if it is computed
    is_required: bool


def add_libraries(policy: Proposal, lines: list[str], names: set[str]) -> None:
    if "psycopg-binary" in names or any(re.match(r"psycopg *\[[^\]]*binary", line) for line in lines):
        names = names - {"psycopg"}
    policy.system_packages += sorted({package for name in names for package in _LIBRARIES.get(name, ())})


def add_static_files(policy: Proposal, project: Project, django_settings: str) -> None:
    """Without the manifest, every test that renders a page would fail on the parent too, and so be excused."""
    settings = "\n".join(map(project.text, _settings_files(project, django_settings)))
    has_manifest = re.search(r"(?m)^[^#\n]*Manifest\w*Storage", settings)
    # Collecting over files that are committed would change them, which no step may do.
    is_committed = project.find("staticfiles.json", "**/admin/css/base.css")
    if has_manifest and not is_committed and (managers := find_managers(project)):
        command = shlex.join(["python", managers[0], "collectstatic", "--noinput", f"--settings={django_settings}"])
        policy.build.append(f"{command} || true")  # the settings may want that storage only in production


def add_services(policy: Proposal, project: Project, habits: Habits, django_settings: str, names: set[str]) -> None:
    """Follow the project's CI or, without one, its settings. Where SQLite will do, there is no server."""
    files = _settings_files(project, django_settings)
    settings = re.sub(r"(?m)^\s*#.*", "", "\n".join(map(project.text, files)))
    variables = {one.name: one for path in files for one in _variables(project.text(path))}
    job = habits.test_jobs[0] if habits.test_jobs else Job("", "", {}, {}, set())
    images = {name: str(service.get("image", name)) for name, service in job.services.items()}
    if "sqlite" in job.text:
        images = {name: image for name, image in images.items() if not re.search(r"postg|mysql|maria", image)}
    has_driver = any(re.match(r"psycopg|asyncpg|pg8000", name) for name in names)

    env = _values(project, job, variables, policy, has_driver=has_driver, is_django=bool(django_settings))
    in_use = "\n".join([*env.values(), settings if django_settings and "sqlite" not in settings + str(env) else ""])
    needs_postgres = has_driver and bool(re.search(r"postg", "\n".join([in_use, *images.values()])))
    needs_redis = any(re.search(r"redis|valkey", image) for image in images.values()) or (
        bool(re.search(r"django_redis\.cache|backends\.redis", settings)) and not re.search(r"locmem|dummy", settings)
    )
    if needs_postgres or needs_redis:
        env = _on_loopback(env, variables, set(job.services))
    if needs_postgres:
        created = [table(service, "env") for service in job.services.values()]
        _add_postgres(policy, {k: str(v) for one in created for k, v in one.items()}, env, variables, settings)
    if needs_redis:
        policy.system_packages.append("redis-server")
        policy.services["redis"] = Service(run="redis-server --dir /tmp --save ''", ready="redis-cli ping")
    policy.env |= env

    others = [image for image in images.values() if not re.search(r"postgres|redis|valkey", image)]
    others += re.findall(r"\.db\.backends\.(mysql|oracle|postgis|spatialite)", in_use) + _OTHER_SERVER.findall(str(env))
    for server in dict.fromkeys(others):
        policy.todo.append(f"the tests seem to need {server}. Add it to `system_packages`, and run it in [services].")


def _values(
    project: Project, job: Job, variables: dict[str, Variable], policy: Proposal, *, has_driver: bool, is_django: bool
) -> dict[str, str]:
    """What CI sets of the variables that the settings read, and a value for each that they cannot do without."""
    assignment = re.compile(r"""(?m)^(?:export )?(\w+) *= *["']?([^\s"'#$]*)["']?\s*(?:#.*)?$""")
    dotenv = project.upwards(".env") or ".env"
    committed = (
        dict(assignment.findall(project.text(dotenv))) if project.from_root(dotenv) in project.root.files else {}
    )
    examples = dict(assignment.findall("\n".join(map(project.text, project.find(*_EXAMPLES)))))
    env = {
        name: value
        for name, value in job.env.items()
        if name != "CI"
        and (name in variables or (job.services and (_URL.match(value) or re.match(_OF_POSTGRES, name))))
    }
    for name, default, is_required in variables.values():
        if name in env or name in committed:
            continue
        if name.endswith("SECRET_KEY") and (is_required or (is_django and default is None)):
            env[name] = "a-key-for-the-tests-in-the-sandbox-and-for-nothing-else"
        elif is_required and examples.get(name):
            env[name] = examples[name]
        elif is_required and name.endswith("DATABASE_URL"):
            env[name] = "postgresql://postgres@localhost/postgres" if has_driver else "sqlite:////tmp/db.sqlite3"
        elif is_required and name in examples:
            env[name] = ""
        elif is_required:
            policy.todo.append(f"the settings need the variable {name}. Give it a value for tests under [env].")
    return {name: value for name, value in env.items() if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)}


def _on_loopback(env: dict[str, str], variables: dict[str, Variable], hosts: set[str]) -> dict[str, str]:
    """In CI and under Compose, a server has a host of its own."""
    moved = {}
    for name, value in ({name: one.default or "" for name, one in variables.items()} | env).items():
        if value in hosts or re.fullmatch(rf"({_OF_POSTGRES}|\w*REDIS_?)(HOST|SERVER)", name):
            new = "localhost" if value not in ("", "127.0.0.1") or name in env else value
        elif re.fullmatch(rf"{_OF_POSTGRES}PORT", name) and value:
            new = "5432"
        else:
            new = _URL.sub(
                lambda url: (
                    f"{url[1]}://{url[2] or ''}{url[3] or ''}{'@' * (url[2] is not None)}localhost{url[5] or ''}"
                ),
                value,
            )
            new = value if name not in env and re.search(r"[@/](localhost|127\.0\.0\.1)\b", value) else new
        if name in env or new != value:
            moved[name] = new
    return moved


def _add_postgres(
    policy: Proposal, of_service: dict[str, str], env: dict[str, str], variables: dict[str, Variable], settings: str
) -> None:
    values = [*of_service.items(), *({name: one.default or "" for name, one in variables.items()} | env).items()]
    urls = [url for url in _URL.findall("\n".join([settings, *env.values()])) if url[0] != "redis"]
    databases_block = settings.partition("DATABASES")[2].partition("\n}")[0]
    users = [value for name, value in values if re.fullmatch(rf"{_OF_POSTGRES}USER(NAME)?", name)]
    users += [url[1] for url in urls] + re.findall(_IN_SETTINGS.format("USER"), databases_block)
    databases = [value for name, value in values if re.fullmatch(rf"{_OF_POSTGRES}(NAME|DB|DATABASE)", name)]
    databases += [url[4][1:] for url in urls] + re.findall(_IN_SETTINGS.format("NAME"), databases_block)
    if "POSTGRES_DB" not in of_service:  # the official image then names the database after the user
        databases.append(of_service.get("POSTGRES_USER", ""))
    options = [
        f"--{kind} {shlex.quote(name)}"
        for kind, names in (("user", users), ("database", databases))
        for name in dict.fromkeys(names)
        if name not in ("", "postgres") and "$" not in name
    ]
    policy.system_packages.append("postgresql")
    policy.setup.append(" ".join(["patchkiln-postgres create", *options]))
    policy.services["postgres"] = Service(run="patchkiln-postgres", ready="pg_isready -q")
    policy.env |= {"PGHOST": "localhost", "PGUSER": "postgres"}
    for host in set(re.findall(_IN_SETTINGS.format("HOST"), databases_block)) - {"localhost", "127.0.0.1"}:
        policy.todo.append(
            f"the settings look for the database at {host}, but it runs at localhost. Use other settings."
        )


def _settings_files(project: Project, django_settings: str) -> list[str]:
    """Django's module and those that it takes in whole, or else the files that are named for settings."""
    if not django_settings:
        return project.find("config.py", "settings.py", "conftest.py", "!/docs/", "!/example*/")

    def files_of(module: str) -> list[str]:
        path = module.replace(".", "/")
        return sorted(project.find(f"**/{path}.py", f"**/{path}/__init__.py"), key=len)[:1]

    files = files_of(django_settings)
    for path in files:
        for dots, module in re.findall(r"(?m)^from (\.*)([\w.]+) import \*", project.text(path)):
            folder = posixpath.normpath(posixpath.join(path, *[".."] * len(dots))) if dots else "."
            files += [one for one in files_of(f"{folder}/{module}".removeprefix("./")) if one not in files]
    return files[::-1]


def _variables(source: str) -> Iterator[Variable]:
    """Those that a module reads through os, django-environ, environs, decouple or pydantic-settings."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    # django-environ takes defaults as `Env(DEBUG=(bool, False))`.
    with_defaults = {node.arg for node in ast.walk(module) if isinstance(node, ast.keyword)}
    for statement in module.body:
        if (
            isinstance(statement, ast.ClassDef)
            and "BaseSettings" in map(ast.unparse, statement.bases)
            and "env_prefix" not in source
        ):
            for field in statement.body:
                if isinstance(field, ast.AnnAssign):
                    yield Variable(ast.unparse(field.target).upper(), _text(field.value), field.value is None)
        is_sure = isinstance(statement, ast.Assign | ast.AnnAssign) and not any(
            isinstance(n, ast.IfExp) for n in ast.walk(statement)
        )
        for node in ast.walk(statement):
            match node:
                case ast.Subscript(source_node, ast.Constant(str(name)), ast.Load()) if ast.unparse(
                    source_node
                ).endswith("environ"):
                    yield Variable(name, None, is_sure)
                case ast.Call(function, arguments, keywords) if _READS_A_VARIABLE.fullmatch(
                    called := ast.unparse(function)
                ):
                    name = (_text(arguments[0]) if arguments else "DATABASE_URL" * (called == "env.db")) or ""
                    defaults = arguments[1:] + [keyword.value for keyword in keywords if keyword.arg == "default"]
                    may_be_unset = defaults or name in with_defaults or called.endswith(("get", "getenv"))
                    if name.isupper():
                        yield Variable(name, _text(defaults[0]) if defaults else None, is_sure and not may_be_unset)
                case ast.Call(function, [], keywords) if ast.unparse(function) == "dj_database_url.config":
                    default = next((keyword.value for keyword in keywords if keyword.arg == "default"), None)
                    yield Variable(
                        "DATABASE_URL", _text(default), is_sure and default is None and "sqlite" not in source
                    )


def _text(node: ast.expr | None) -> str | None:
    return str(node.value) if isinstance(node, ast.Constant) and node.value is not None else None
