import sys
import types

import pytest

from rfpad.torch import libraries


@pytest.mark.parametrize("module", ["torch.nn.modules.conv", "builtins", "collections.abc"])
def test_python_and_torch_are_no_part_of_a_model(module):
    assert libraries.is_foundation(module)


@pytest.mark.parametrize("module", ["__main__", "torchaudio.models", None])
def test_a_script_and_other_packages_may_be_parts_of_a_model(module):
    assert not libraries.is_foundation(module)


def test_a_users_module_with_the_name_of_one_of_pythons_is_the_users(monkeypatch, tmp_path):
    own = types.ModuleType("wave")
    own.__file__ = str(tmp_path / "wave.py")
    monkeypatch.setitem(sys.modules, "wave", own)
    assert not libraries.is_foundation("wave.layers")
