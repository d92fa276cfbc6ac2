import pytest

from rfpad.core.layer import describe
from rfpad.histories import parse_behavior
from rfpad.histories.stock import same_results, with_one_pin


@pytest.mark.parametrize(
    ("op", "arguments", "behavior", "expected"),
    [
        ("conv", {"kernel": 3, "padding": 1}, "1", True),
        ("conv", {"kernel": 3, "stride": 2, "padding": "same_upper"}, "5", True),
        ("max_pool", {"kernel": 3}, "1", True),
        ("max_pool", {"kernel": 3, "padding": 1}, "2", False),  # a zero could win
        ("max_pool", {"kernel": 3, "padding": 1}, "3", True),
        ("max_pool", {"kernel": 1, "stride": 2, "padding": "same_upper"}, "1", True),
        ("max_pool", {"kernel": 2, "stride": 2, "padding": "same_upper"}, "1", False),
        ("avg_pool", {"kernel": 3, "padding": 1, "count_include_pad": True}, "5", True),
        # MXNet keeps a last window that starts past the input.
        ("max_pool", {"kernel": 1, "stride": 2, "ceil_mode": True}, "mxnet:1.9", False),
        ("conv", {"kernel": 3, "padding": 1, "padding_mode": "reflect"}, "mxnet:1.9", False),
    ],
)
def test_a_layer_gives_stock_results_unless_its_behavior_differs(op, arguments, behavior, expected):
    layer = describe(op, 1, **arguments)
    assert same_results(layer, parse_behavior(behavior), layer) is expected


def test_two_spellings_of_one_padding_give_the_same_results():
    same, numbers = (describe("conv", 1, kernel=3, stride=2, padding=p) for p in ("same", 1))
    assert same_results(same, parse_behavior("5"), numbers)
    assert not same_results(same, parse_behavior("4"), numbers)


def test_a_stock_layer_that_reads_a_mask_needs_the_pin_for_masks():
    mean = describe("global_avg_pool", 1)
    candidates = with_one_pin(parse_behavior("1"))
    kept = [each for each in candidates if same_results(mean, each, mean, stock_reads_mask=True)]
    assert list(map(str, kept)) == ["rfpad:1,rf_use_mask=true"]


def test_another_toolkits_behavior_gets_no_pins():
    assert list(map(str, with_one_pin(parse_behavior("aidge:0.5")))) == ["aidge:0.5"]
