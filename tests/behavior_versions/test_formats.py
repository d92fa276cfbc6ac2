import json
import os
import tomllib

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from behavior_versions import ConfigError
from behavior_versions.config import load, parse

TRICKY_TOML = '''\
a = """x = 1
[fake] \\""" ""y"""""
b = \'\'\'
[[fake]]\'\'\'\'
"c.d" . 'e' = { f = [1, { g = "}#" }], h.i = 1979-05-27 07:32:00Z }  # ]
j = [ # ]
  -inf, [], "\\\\",
]
[[k.l]]
[[ k . l ]]
[k.l.m]
"\\u006e" = 0x10
[k]
last = 1'''


def line_of(document, table, key):
    return document.line(table.locations[key].key)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_toml_places_survive_strings_inline_tables_and_dotted_keys(newline):
    document = parse("a.toml", TRICKY_TOML.replace("\n", newline))
    root = document.root
    assert root == tomllib.loads(TRICKY_TOML)
    assert [line_of(document, root, key) for key in root] == [1, 3, 5, 6, 9]
    assert [document.line(start) for start in root["k"]["l"].starts] == [9, 10]
    assert line_of(document, root["k"]["l"][1]["m"], "n") == 12
    assert line_of(document, root["k"], "last") == 14


WORDS = st.text("ab \"'\\#:,[]{}=.\né😀", max_size=6)
TABLES = st.dictionaries(
    WORDS,
    st.recursive(
        st.booleans() | st.integers(-9, 99) | WORDS,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
        max_leaves=8,
    ),
    min_size=1,
    max_size=3,
)


def toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml_value(k)} = {toml_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",\n".join(map(toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(TABLES)
def test_every_format_gives_back_what_was_written(data):
    toml = "\n".join(f"{toml_value(key)} = {toml_value(value)}" for key, value in data.items())
    for flow in (False, True):
        text = yaml.safe_dump(data, default_flow_style=flow, allow_unicode=True)
        assert parse("a.yaml", text).root == data
    for name, text, read in (
        ("a.toml", toml, lambda value: tomllib.loads(f"v = {value}")["v"]),
        ("a.json", json.dumps(data, indent=1), json.loads),
    ):
        root = parse(name, text).root
        assert root == data
        assert {key: read(text[at.start : at.end]) for key, at in root.locations.items()} == data


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.text("a1 \"'\\#:,[]{}=.\n-&*!<?|\r\x07", max_size=14))
def test_any_text_is_read_or_gets_a_config_error_that_names_the_file(text):
    for name in ("a.toml", "a.yaml", "a.json"):
        try:
            outcome = parse(name, text).name
        except ConfigError as error:
            outcome = str(error)
        assert outcome.startswith(name)
        assert "cannot be followed" not in outcome


def test_yaml_tags_are_never_run(tmp_path):
    made = tmp_path / "made"
    root = parse("a.yaml", f"a: !!python/object/apply:os.mkdir ['{made}']\nb: !ref x\nc: 1").root
    assert root["c"] == 1
    assert not made.exists()


def test_yaml_merges_as_pyyaml_does():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc:\n  <<: [*a, *b]\n  x: 3\n---\n"
    assert parse("a.yaml", text).root["c"] == {"x": 3, "y": 1, "z": 2}


def test_yaml_keys_stay_text_and_ambiguous_numbers_are_no_numbers():
    root = parse("a.yaml", "on: no\nyes: 'no'\nn: 010\nt: 1:30").root
    assert root == {"on": False, "yes": "no", "n": "010", "t": "1:30"}


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(200))
BAD_FILES = [
    ("a.toml", b"", "is empty"),
    ("a.toml", b"# nothing\n", "no keys"),
    ("a.toml", b'a = 1\nb = "cut', "a.toml:2: not valid TOML"),
    ("a.toml", b"a = 1\n\na = 2\n", 'a.toml:3: "a" is given twice'),
    ("a.json", b'{"a": 1,\n"b": ', "a.json:2: not valid JSON"),
    ("a.yaml", b"a: 1\nb: [1,\n", "a.yaml:2: not valid YAML"),
    ("a.yaml", b"a: 1\n---\na: 2\n", "a.yaml:3: a second YAML document"),
    ("a.yaml", b"a: &a [*a]", "no finished anchor"),
    ("a.yaml", b"- 1", "maps keys to values"),
    ("a.yaml", BOMB.encode(), "aliases spelt out"),
    ("a.yaml", CHAIN.encode(), "limit of 100 levels"),
    ("a.yaml", b"a: " + b"[" * 10**5, "limit of 100 levels"),
    ("a.json", b"[" * 10**5, "limit of 100 levels"),
    ("a.toml", b"a = " + b"[" * 10**5, "limit of 100 levels"),
    ("a.toml", b"a." * 10**5 + b"a = 1", "limit of 100 levels"),
    ("a.toml", b"a = 0x" + b"f" * 10**4, "limit of 500 digits"),
    ("a.json", b'{"a": ' + b"9" * 10**4 + b"}", "limit of 500 digits"),
    ("a.toml", b"#" * (4 * 2**20 + 1), "limit of 4 MiB"),
    ("a.toml", "a = 1".encode("utf-16"), "UTF-16"),
    ("a.toml", "a = 1\n# é".encode("latin-1"), "a.toml:2: this is not UTF-8"),
    ("a.ini", b"a = 1", "unknown type"),
]


@pytest.mark.parametrize(("name", "content", "problem"), BAD_FILES, ids=range(len(BAD_FILES)))
def test_a_bad_file_gets_one_clear_error(tmp_path, name, content, problem):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=problem):
        load(tmp_path / name)


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.toml")
    for name, problem in (("pipe.toml", "a pipe"), (".", "a directory"), ("x.toml", "no such")):
        with pytest.raises(ConfigError, match=problem):
            load(tmp_path / name)
