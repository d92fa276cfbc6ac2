import dataclasses
import pickle
import sys
import threading
import warnings

import pytest

from behavior_versions import Behavior, Setting, UnsetWarning, flag
from behavior_versions.reads import watch_reads
from tests.support.tokenizer import Tokenizer


def toolkit(**options):
    class Gain(Behavior, history="gain", versions=[1, 2]):
        double: bool = flag(since=2, off="Once.", on="Twice.", why="Why.")
        offset: float = flag(since=2, old=0.0, new=0.5, why="Why.")

    return Setting(Gain, "GAIN_BEHAVIOR", **options)


def test_a_read_is_recorded_with_its_line_once_also_from_an_earlier_behavior():
    setting = toolkit()
    earlier = setting.current()
    with setting.record() as reads:
        line = sys._getframe().f_lineno + 1
        assert [earlier.offset for _ in range(3)] == [0, 0, 0]
        assert not Tokenizer.at(1).split_digits
    assert not earlier.double
    assert reads == {"offset": [f"{__file__}:{line}"]}


def test_handling_a_behavior_reads_no_flag_but_unpacking_it_reads_all():
    setting = Setting(Tokenizer, "TOK_BEHAVIOR")
    with setting.record() as reads, setting.scope(2, split_digits=True) as now:
        assert hash(now) == hash(pickle.loads(pickle.dumps(now))) == hash(Tokenizer.parse(str(now)))
        assert (reads, reads.version) == ({}, [])
        dataclasses.asdict(now)
    assert list(reads) == list(Tokenizer.flags)


@pytest.mark.parametrize("name", ["flag_values", "pins"])
def test_taking_all_values_reads_every_flag(name):
    setting = toolkit()
    with setting.record() as reads:
        getattr(setting.current(), name)
    assert list(reads) == ["double", "offset"]
    assert reads["offset"][0].startswith(__file__)


def test_comparing_behaviors_is_a_branch_on_the_version():
    setting = toolkit()
    with setting.record() as reads:
        assert setting.current() == setting.registry.at(1)
    assert (reads, len(reads.version)) == ({}, 1)


def test_other_threads_and_registries_defined_later_are_seen():
    names = []
    with watch_reads(lambda behavior, name, frame: names.append(name)):
        setting = toolkit()
        thread = threading.Thread(target=lambda: setting.current().double)
        thread.start()
        thread.join()
    assert names == ["double"]


def test_afterwards_a_flag_is_a_plain_attribute_again():
    setting = toolkit()
    with setting.record() as outer:
        with pytest.raises(KeyError), setting.record():
            raise KeyError
        assert not setting.current().double
    assert list(outer) == ["double"]
    assert not hasattr(setting.registry, "double")


def test_reading_a_flag_with_no_version_warns_once_at_the_reading_line():
    setting = toolkit(warn_unset=True)
    with pytest.warns(UnsetWarning, match="double.*GAIN_BEHAVIOR") as caught:
        assert not any(setting.current().double for _ in range(3))
    assert [each.filename for each in caught] == [__file__]


def test_a_pinned_version_or_flag_does_not_warn(monkeypatch):
    setting = toolkit(warn_unset=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert str(setting.current()) == "gain:1"
        with setting.scope(1) as now, setting.scope(offset=1.0):
            assert not now.double
        with setting.scope(double=False), setting.scope() as now:
            assert not now.double
            with pytest.raises(UnsetWarning, match="offset"):
                assert now.offset == 0
        assert not setting.set(setting.current()).double
        setting.reset()
        monkeypatch.setenv("GAIN_BEHAVIOR", "1")
        assert not setting.current().double


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["plain", "warn_unset", "record"])
def test_a_read_compiles_and_follows_the_behavior(mode, monkeypatch):
    torch = pytest.importorskip("torch")
    torch._dynamo.reset()
    is_whole = mode == "plain" or torch.__version__ >= "2.13"
    monkeypatch.setenv("GAIN_BEHAVIOR", "2,offset=0.25")
    setting = toolkit(warn_unset=mode == "warn_unset")

    @torch.compile(fullgraph=is_whole, backend="eager")
    def model(x):
        now = setting.current()
        return x * (2 if now.double else 1) + now.offset

    with setting.record() if mode == "record" else setting.scope(2, offset=0.25) as reads:
        assert model(torch.ones(1)).item() == 2.25
    assert mode != "record" or set(reads) == {"double", "offset"}
    assert model(torch.ones(1)).item() == 2.25
    setting.set(1)
    assert model(torch.ones(1)).item() == 1
    if mode == "warn_unset":
        setting.reset()
        monkeypatch.delenv("GAIN_BEHAVIOR")
        with pytest.warns(UnsetWarning):
            assert model(torch.ones(1)).item() == 1
