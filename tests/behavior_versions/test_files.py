import os
import signal
import struct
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


def acl(user):
    """A POSIX ACL as Linux stores it, in which the owner and one more user may read and write."""
    entries = [(0x01, 6, -1), (0x02, 6, user), (0x04, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except (AttributeError, OSError) as error:
        pytest.skip(f"this file system cannot hold {name}: {error}")


@pytest.mark.parametrize(
    ("name", "value"), [("user.note", b"x"), ("system.posix_acl_access", acl(user=1234))]
)
def test_extended_attributes_stay(path, name, value):
    set_attribute(path, name, value)
    replace_file(path, b"new")
    assert (path.read_bytes(), os.getxattr(path, name)) == (b"new", value)


def test_a_file_gains_no_reader_from_its_directorys_default_acl(path):
    set_attribute(path.parent, "system.posix_acl_default", acl(user=1234))
    replace_file(path, b"new")
    assert "system.posix_acl_access" not in os.listxattr(path)
