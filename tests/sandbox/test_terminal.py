from patchkiln_sandbox.api import Command


def read_until(output, mark):
    shown = b""
    while mark not in shown:
        shown += next(output)
    return shown


def test_a_command_has_a_terminal_with_a_size_and_signals(fresh):
    script = 'trap "stty size; exit 7" INT; stty size </dev/tty; read -r word; echo "$word $NAME $PWD"'
    with fresh.terminal(Command(f"{script}; while :; do sleep 0.1; done", env={"NAME": "set"}), 30, 100) as terminal:
        output = terminal.output()
        read_until(output, b"30 100\r\n")
        terminal.send(b"typed\r")
        read_until(output, b"typed set /kiln/repo\r\n")
        terminal.resize(40, 120)
        terminal.send(b"\x03")
        assert b"40 120" in b"".join(output)
        assert terminal.exit_code() == 7
    assert fresh.run([Command("true")])[0].ok


def test_the_output_ends_although_a_process_keeps_the_terminal(fresh):
    with fresh.terminal(Command("trap '' HUP; sleep 600 & echo last"), 24, 80) as terminal:
        assert b"last" in b"".join(terminal.output())
        assert terminal.exit_code() == 0
