"""Imports a tool in a sandbox that waits for a job, and then becomes the process that the check would have started.

It runs in the sandbox as `python -c SOURCE TOOL FOLDER COPY`, with the check's variables and folder. It loads only what
the tool would load before it reads a file of the project's. Whenever that might differ from a fresh start, it exits
with FOLDER still in place, and the check's shell (see ahead.py) runs the command in the ordinary way.
"""

# pathlib must not be imported before the guard is in place.
# ruff: noqa: PTH109, PTH110, PTH116, PTH120, PTH121, PTH123, PTH208

import os
import sys

TOOL, FOLDER, COPY = sys.argv[1:]
wanted = {"sitecustomize", "usercustomize"}  # every top-level module that was looked for


def in_copy(path: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{COPY}/")


class Guard:
    """Ends the process before it can import anything of the repository's."""

    @staticmethod
    def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
        wanted.add(name.partition(".")[0])
        for finder in [finder for finder in sys.meta_path if finder is not Guard]:
            if spec := finder.find_spec(name, path, target):
                if any(
                    map(in_copy, [str(spec.origin)] if spec.has_location else spec.submodule_search_locations or ())
                ):
                    os._exit(1)
                return spec
        return None


def folders_present() -> list[object]:
    """Changes when a folder of the path comes or goes."""
    return list(map(os.path.exists, sys.path))


def has_new_packages() -> bool:
    """A job may install one while this process is still starting, so this goes by FOLDER, which was made before."""
    folders = [folder for folder in sys.path if os.path.exists(folder) and not in_copy(folder)]
    return any(os.stat(folder).st_mtime_ns >= os.stat(FOLDER).st_mtime_ns for folder in folders)


def shadowed(folders: list[str]) -> bool:
    """Whether the repository now has a module of the same name as one that is loaded."""
    names = wanted | {name.partition(".")[0] for name in sys.modules}
    for folder in filter(os.path.isdir, filter(in_copy, folders)):
        if any(name.partition(".")[0] in names - {"__main__"} for name in os.listdir(folder)):
            return True
    return False


def read_words(path: str) -> list[str]:
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def is_run_by_this_python(script: str) -> bool:
    import shutil

    with open(script, "rb") as file:
        first_line = os.fsdecode(file.readline()).strip()
    python = shutil.which(first_line.removeprefix("#!/usr/bin/env ").removeprefix("#!")) or ""
    return os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(python, sys.executable)


def freeze() -> None:
    """pytest ends with several full collections, which need not go through the tool's own objects.

    Freezing also hides them from these functions, with which gevent finds locks, so asking for one undoes it.
    """
    import gc

    functions = {name: vars(gc).pop(name) for name in ("get_objects", "get_referrers", "get_freeze_count")}

    def unfreeze(name: str) -> object:
        if name not in functions:
            raise AttributeError(f"module 'gc' has no attribute {name!r}")
        gc.unfreeze()
        vars(gc).update(functions)
        return functions[name]

    vars(gc)["__getattr__"] = unfreeze
    gc.collect()
    gc.freeze()


def main() -> None:
    adds_folder = not getattr(sys.flags, "safe_path", False)
    del sys.path[:adds_folder]
    sys.meta_path.insert(0, Guard)
    if sys.flags.no_site:  # the trial start, which shows whether a real one would run the repository's code
        import site

        return site.main()

    import runpy
    import shutil

    if TOOL == "pytest":
        __import__("pytest")
        for plugin in sys.modules["_pytest.config"].default_plugins:
            __import__(f"_pytest.{plugin}")
    else:
        __import__({"mypy": "mypy.main", "black": "black", "flake8": "flake8.main.cli"}[TOOL])
    sys.meta_path.remove(Guard)
    freeze()
    before, cwd = folders_present(), os.getcwd()

    with open(f"{FOLDER}/request") as request:
        caller = f"/proc/{int(request.readline())}"
    _, _, _, _, *command = read_words(f"{caller}/cmdline")
    os.chdir(cwd)  # the batch may have replaced the folder
    script = None if command[1:3] == ["-m", TOOL] else shutil.which(command[0])
    first = [os.path.dirname(script) if script else cwd][:adds_folder]
    if folders_present() != before or has_new_packages() or shadowed([*first, *sys.path]):
        return None
    if script and not is_run_by_this_python(script):
        return None
    output = os.open(f"{caller}/fd/1", os.O_WRONLY)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)

    # The check's command may have put the folder of our pytest plugin at the front.
    old_path = os.environ.get("PYTHONPATH", "")
    os.environ.clear()
    os.environ.update(word.partition("=")[::2] for word in read_words(f"{caller}/environ"))
    new_path = os.environ.get("PYTHONPATH", "")
    sys.path[:0] = first + ([new_path.partition(":")[0]] if new_path != old_path else [])
    sys.modules["importlib"].invalidate_caches()
    shutil.rmtree(FOLDER)

    fresh = sys.modules["__main__"] = type(sys)("__main__")
    if script:
        sys.argv, sys.orig_argv = [script, *command[1:]], [sys.executable, script, *command[1:]]
        fresh.__file__ = script
        with open(script, "rb") as file:
            code = compile(file.read(), script, "exec", dont_inherit=True)
        return exec(code, fresh.__dict__)
    sys.argv, sys.orig_argv = ["-m", *command[3:]], command
    runpy._run_module_as_main(TOOL)  # type: ignore[attr-defined]  # what `python -m` calls
    return None


main()
