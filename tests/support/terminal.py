"""Runs `orch` on a pseudo-terminal, and shows the screen as a user would see it."""

import contextlib
import os
import select
import subprocess
import termios

import pyte

from tests.support.system import eventually, require

# Settings of the terminal that runs the tests, which rich would obey.
_INHERITED = ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")


class OnTerminal:
    def __init__(self, orch, *arguments, columns=120, rows=40, **env):
        self._screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self._stream, self.raw = pyte.ByteStream(self._screen), b""
        self._master, own = os.openpty()
        termios.tcsetwinsize(own, (rows, columns))
        inherited = {name: value for name, value in orch.env.items() if name not in _INHERITED}
        self.process = orch.adopt(
            subprocess.Popen(
                [require("setsid"), "--ctty", *orch.prefix, orch.program, *map(str, arguments)],
                cwd=orch.folder,
                env=inherited | {"TERM": "xterm-256color", "PYTHONUTF8": "1"} | env,
                stdin=own,
                stdout=own,
                stderr=own,
            )
        )
        os.close(own)

    @property
    def lines(self):
        """Those that have scrolled away too."""
        screen = self._screen
        gone = ["".join(row[x].data for x in range(screen.columns)) for row in screen.history.top]
        return [line.rstrip() for line in (*gone, *screen.display) if line.strip()]

    @property
    def visible_lines(self):
        return [line.rstrip() for line in self._screen.display]

    @property
    def text(self):
        return " ".join(" ".join(self.lines).split())

    @property
    def has_cursor(self):
        return not self._screen.cursor.hidden

    def wait_for(self, words):
        seen = None

        def is_shown():
            nonlocal seen
            self._read()
            is_new, seen = len(self.raw) != seen, len(self.raw)
            return is_new and words in self.text  # Drawing the screen is slow.

        eventually(is_shown)

    def press(self, keys):
        os.write(self._master, keys)

    def resize(self, columns):
        self._read()
        self._screen.resize(columns=columns)
        termios.tcsetwinsize(self._master, (self._screen.lines, columns))

    def close_window(self):
        os.close(self._master)

    def finish(self, code=0):
        eventually(lambda: self._read() or self.process.poll() is not None)
        self._read()
        os.close(self._master)
        assert (self.process.returncode, self.has_cursor) == (code, True), self.text
        assert "Traceback" not in self.text
        return self

    def _read(self):
        with contextlib.suppress(OSError):  # it is raised once the program has gone
            while select.select([self._master], [], [], 0.01)[0]:
                self.raw += (data := os.read(self._master, 1 << 16))
                self._stream.feed(data)
