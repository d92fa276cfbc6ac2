import os
import signal
import subprocess
import sys

import pytest

from behavior_versions.files import replace_file


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    return tmp_path / "a"


def test_a_read_only_file_is_left_alone(path):
    path.chmod(0o444)
    with pytest.raises(OSError, match="read-only"):
        replace_file(path, b"new")
    assert path.read_bytes() == b"old"


def test_hard_links_are_not_split(path):
    os.link(path, path.with_name("b"))
    with pytest.raises(OSError, match="hard links"):
        replace_file(path, b"new")
    assert path.samefile(path.with_name("b"))


def test_a_new_file_gets_the_usual_mode(path):
    replace_file(path.with_name("b"), b"new")
    assert path.with_name("b").stat().st_mode == path.stat().st_mode


def test_sigterm_ends_the_process_but_leaves_no_draft(path):
    program = (
        "import os, sys; from behavior_versions.files import replace_file;"
        "os.fsync = lambda _: os.kill(os.getpid(), 15); replace_file(sys.argv[1], b'new')"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == -signal.SIGTERM
    assert (os.listdir(path.parent), path.read_bytes()) == (["a"], b"new")
