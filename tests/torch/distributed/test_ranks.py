import pytest
import torch
from torch.utils.data import DataLoader

import rfpad
import rfpad.torch as rt
from rfpad.torch.distributed.ranks import disagreements
from tests.support.two_ranks import TORCHRUN, run_on_two_ranks
from tests.torch.distributed import train_on_ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks(train_on_ranks, tmp_path_factory.mktemp("ranks"), TORCHRUN)


def test_two_ranks_reach_the_weights_of_one_process(ranks):
    model = train_on_ranks.Model(5)
    untrained = model.conv.weight.clone()
    train_on_ranks.train(model)
    assert (model.conv.weight - untrained).abs().max() > 0.01
    for rank in ranks:
        torch.testing.assert_close(rank["weights"], model.state_dict())


def test_ranks_that_disagree_all_get_an_error_that_names_them(ranks):
    for rank in ranks:
        assert rank["layers"].splitlines()[1:] == [
            '  layer "conv": rfpad:4 on rank 0; rfpad:5 on rank 1'
        ]
        assert rank["ops"].splitlines()[1:] == [
            "  ops called without behavior=: rfpad:1 on rank 0; rfpad:2 on rank 1"
        ]


def test_a_rank_that_chose_a_behavior_notices_one_that_never_did(ranks):
    assert ranks[0]["only rank 0 chose"].splitlines()[1:] == [
        "  ops called without behavior=: rfpad:5 on rank 0; rfpad:1 on rank 1"
    ]


def test_a_rank_with_our_layers_notices_one_without(ranks):
    assert ranks[0]["only rank 0 converted"].splitlines()[1:] == [
        '  layer "0": rfpad:5 on rank 0; no rfpad layer on rank 1'
    ]


def test_ranks_agree_where_one_has_only_looked_at_a_behavior(ranks):
    assert [rank["stock on both"] for rank in ranks] == [None, None]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="init_sync came with torch 2.7")
def test_a_process_group_without_peers_is_left_in_peace():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        model = train_on_ranks.Model(5)
        assert torch.nn.parallel.DistributedDataParallel(model, init_sync=False).module is model
    finally:
        torch.distributed.destroy_process_group()


def test_ranks_that_agree_are_named_together():
    reports = {0: {"a": "5", "b": "5"}, 1: {"a": "5"}, 2: {"a": "5", "b": "5"}}
    assert disagreements(reports) == ["b: 5 on ranks 0, 2; no rfpad layer on rank 1"]


def test_a_layer_keeps_its_behavior_in_a_spawned_worker():
    with rfpad.behavior(3):
        pool = rt.MaxPool1d(2, padding=1)
    loader = DataLoader(
        [torch.tensor([[-1.0, -2.0]])],
        batch_size=None,
        collate_fn=pool,
        num_workers=1,
        multiprocessing_context="spawn",
    )
    assert [y.tolist() for y in loader] == [[[-1, -2]]]
