"""Read the commands and variables that cpr prints, as a shell would."""

import re
import shlex
import subprocess


def words_of(command):
    """The arguments of a command that cpr suggests."""
    _program, *words = shlex.split(command)
    return words


def pasted_variables(text):
    """The variables that a shell would set from the line to paste."""
    lines = re.findall(r"(?m)^ *export ((?:CUDF_POLARS|RAPIDSMPF)_\w+=.*)$", text)
    return dict(word.split("=", 1) for pasted in lines for word in shlex.split(pasted))


def as_the_shell_reads_it(line):
    """The arguments that bash would give to `cd` and then to `ncu`."""
    script = f'cd() {{ printf "%s\\0" "$@"; }}; ncu() {{ printf "%s\\0" "$@"; }}; {line}'
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
