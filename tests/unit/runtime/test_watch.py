from pathlib import Path
from types import SimpleNamespace

from windtunnel.core.scratch import Scratch
from windtunnel.runtime.watch import Watch


def test_a_command_is_left_waiting_only_after_a_whole_idle_interval(tmp_path):
    scratch = Scratch(str(tmp_path))
    watch = Watch(SimpleNamespace(has_command_ended=False, pid=None), scratch, None, is_shown=False)
    assert watch._look(9.9) is None
    Path(scratch.finished).write_text("\n")  # The training ends just before the first look at processor time.
    assert watch._look(10.1) is None
    assert watch._look(20.2) == "left-waiting"
