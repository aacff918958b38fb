"""The folder that holds the runs' fingerprints while they are compared."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

from windtunnel.runtime.scratch import scratch_folder

# Its input ends when we do. It then gives the script, which may be writing here, a moment to be stopped.
_JANITOR = 'read -r _; sleep 1; chmod -R u+rwx "$0"; rm -rf "$0"'


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A scratch folder that is deleted even if we are killed. It can hold gigabytes."""
    with scratch_folder() as folder:
        command, quiet = ["/bin/sh", "-c", _JANITOR, str(folder)], subprocess.DEVNULL
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as sh:
            try:
                yield folder
            finally:
                sh.kill()
