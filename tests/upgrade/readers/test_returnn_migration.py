"""Migrating RETURNN configs as they are really written. RETURNN itself loads the results."""

import json

import pytest

import rfpad
from rfpad import ConfigError
from tests.support.cli import rfpad_cli

pytestmark = pytest.mark.usefixtures("tensorflow_hidden")

HEAD = '#!rnn.py\nbackend = "torch"\n'
SISYPHUS_ENDING = "config = {}\n\nlocals().update(**config)\n"
RECIPE = """\
def model_def(*, epoch):
    pass

model_def.behavior_version = 21
model_def.backend = "torch"
config = dict(behavior_version=model_def.behavior_version)
"""


@pytest.fixture
def write(tmp_path):
    def run(text, name="train.config"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return run


def loaded(path):
    from returnn.config import Config

    config = Config()
    config.load_file(str(path))
    return config.typed_dict


def test_a_config_with_sisyphus_ending_goes_to_38_with_a_pin_for_each_key(write):
    path = write(f"{HEAD}behavior_version = 21\n{SISYPHUS_ENDING}")
    migration, keys = rfpad.migrate(path, write=True), loaded(path)
    assert keys["behavior_version"] == 38
    assert {name: keys[name] for name in migration.pins} == migration.pins
    assert keys["rf_use_mask_conv"] is keys["rf_conformer_conv_norm_use_mask"] is False
    assert "rf_use_mask" not in keys
    assert rfpad.migrate(path).diff == ""


def test_a_version_inside_sisyphus_ending_is_raised_there(write):
    path = write(HEAD + SISYPHUS_ENDING.replace("{}", '{"behavior_version": 31}'))
    rfpad.migrate(path, new=32, write=True)
    assert (loaded(path)["behavior_version"], loaded(path)["rf_moments_float32"]) == (32, False)


def test_nested_options_are_pinned_in_the_dicts_where_returnn_reads_them(write):
    path = write(
        f"{HEAD}behavior_version = 25\n"
        "from os.path import join\n"
        "torch_distributed = dict(reduce_type='param')\n"
        "torch_cuda_graph = {}\n"
        "torch_batching = {'class': 'BucketOrderingIterDataPipe', 'buckets': []}\n"
        "files = {'class': 'DistributeFilesDataset', 'get_sub_epoch_dataset': join}\n"
        "train = {'class': 'PostprocessingDataset', 'dataset': files, 'map_seq': join}\n"
    )
    migration, keys = rfpad.migrate(path, write=True), loaded(path)
    assert keys["behavior_version"] == 38
    assert keys["train"]["dataset"]["sharding_fix"] is False
    assert keys["torch_batching"]["monotonic_data_keys"] == []
    assert keys["torch_distributed"] == {
        "reduce_type": "param",
        "sync_complete_frac": False,
        "sync_at_epoch_end": False,
    }
    assert keys["torch_cuda_graph"] == {}  # a key would turn the feature on
    assert any("get_sub_epoch_dataset" in note for note in migration.notes)


@pytest.mark.parametrize(
    ("text", "blocked", "step"),
    [
        ("behavior_version = 18", 20, "share_embedding=False"),
        ("behavior_version = 20", 21, "handle_dynamic_dims=False"),
        ("behavior_version = 25\ntrain = helper.dataset()", 26, '"sharding_fix": False'),
        ("behavior_version = 32\ntorch_distributed = options()", 33, '["sync_complete_frac"]'),
    ],
)
def test_a_change_without_a_pin_is_crossed_only_when_it_is_accepted(write, text, blocked, step):
    path = write(HEAD + text)
    migration = rfpad.migrate(path)
    assert migration.new.version == blocked - 1
    assert step in migration.obstacles[0].advice
    assert rfpad_cli("migrate", path, "--to", blocked).status == 2
    assert rfpad.migrate(path, new=blocked, accept=blocked).new.version == blocked


def test_a_net_dict_config_goes_from_0_to_38_once_each_step_is_accepted(write):
    path = write("use_tensorflow = True\nbehavior_version = 0\nnetwork = {}\n")
    steps = [each.version for each in rfpad.migrate(path).obstacles]
    assert steps == [*range(1, 19), 20, 21]
    assert rfpad.migrate(path, accept=steps).new.version == 38


@pytest.mark.parametrize("name", ["train.json", "train.config"])
def test_a_json_config_is_returnns(write, name):
    keys = {"backend": "torch", "behavior_version": 21, "task": "train", "torch_distributed": {}}
    path = write(json.dumps(keys, indent=2), name)
    assert str(rfpad.check(path).old) == "returnn-torch:21"
    rfpad.migrate(path, write=True)
    keys = json.loads(path.read_text())
    assert (keys["behavior_version"], keys["rf_use_mask_pool"]) == (38, False)
    assert keys["torch_distributed"]["sync_at_epoch_end"] is False


def test_a_json_config_at_a_version_that_rfpad_has_too_is_told_by_its_network(write):
    keys = {"behavior_version": 3, "network": {"output": {"class": "softmax"}}}
    assert str(rfpad.check(write(json.dumps(keys), "old.json")).old) == "returnn-tf:3"


def test_a_json_config_may_start_with_a_comment(write):
    text = '// A model.\n{"backend": "torch", "behavior_version": 37}\n'
    rfpad.migrate(path := write(text, "train.json"), write=True)
    assert path.read_text() == text.replace("37", "38")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"backend": "torch", "behavior_version": "21"}, "RETURNN takes a whole number"),
        ({"backend": "Torch", "behavior_version": 21}, 'no history for the backend "Torch"'),
    ],
)
def test_a_mistake_in_a_json_config_is_named(write, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        rfpad.migrate(write(json.dumps(keys), "train.json"))


def test_a_recipe_has_its_version_on_the_model_and_no_place_for_pins(write):
    path = write(RECIPE, "recipe.py")
    assert str(rfpad.check(path).old) == "returnn-torch:21"
    assert rfpad.migrate(path).new.version == 22
    rfpad.migrate(path, new=24, accept=[23, 24], write=True)
    assert path.read_text() == RECIPE.replace("21", "24")


@pytest.mark.parametrize(
    "line",
    [
        "get_global_config().update(overrides)",
        "get_global_config().update({'behavior_version': 24})",
        "helper.setup(config)",
        "helper.setup(config=get_global_config())",
        "alias = config\nhelper.setup(alias)",
    ],
)
def test_code_that_can_change_the_version_is_a_doubt(write, line):
    path = write(f"{HEAD}behavior_version = 38\n{line}\n")
    assert rfpad.check(path).verdict == "unknown"
    with pytest.raises(ConfigError, match="without running it"):
        rfpad.migrate(path)


@pytest.mark.parametrize(
    "line",
    [
        "dim = 512 if behavior_version < 24 else 256",
        "model = f'models/v{behavior_version}/net'",
        "model = 'models/v%(behavior_version)s' % options",
        "def dim():\n    return {22: 512}.get(behavior_version, 256)",
        "dim = 512 if config.int('behavior_version', 0) < 24 else 256",
        "dim = 512 if globals()['behavior_version'] < 24 else 256",
        "dim = 512 if BehaviorVersion.get() < 24 else 256",
        "dim = globals()[name]",
        "dim = eval(formula)",
    ],
)
def test_a_value_that_is_computed_from_the_version_stops_a_migration(write, line):
    path = write(f"{HEAD}behavior_version = 21\n{line}\n")
    assert rfpad.check(path, new=22).verdict == "unknown"
    with pytest.raises(ConfigError, match="compute a value from behavior_version"):
        rfpad.migrate(path, write=True)
    assert "behavior_version = 21" in path.read_text()


@pytest.mark.parametrize(
    "line",
    ["print(f'at {behavior_version}')", "assert behavior_version >= 21", "'behavior_version'"],
)
def test_a_version_that_is_only_printed_or_asserted_stops_nothing(write, line):
    migration = rfpad.migrate(write(f"{HEAD}behavior_version = 21\n{line}\n"), write=True)
    assert migration.new.version == 38


def test_a_program_that_imports_rfpad_is_no_returnn_config(write):
    path = write("import rfpad\nbehavior_version = 5\n", "train.py")
    outcome = rfpad_cli("migrate", path)
    assert (outcome.status, "not a RETURNN config" in outcome.err) == (2, True)
    write("behavior_version = 5\n", "model.toml")
    assert len(rfpad_cli("check", path.parent, "--format", "json").json["files"]) == 1
