"""What each of RETURNN's behavior versions changes, and where RETURNN checks for it.

A flag has the name of RETURNN's own option, where there is one. A change with no option has a name
of rfpad's choosing, and `keep` says how to keep the old result.
"""

from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

from behavior_versions import flag
from rfpad.histories.base import Behavior

VERSIONS = range(39)


def _new_error(since: int, what: str, keep: str) -> Any:
    """Declare a version that changes no number, and only turns a warning into an error."""
    return flag(
        since=since,
        off=f"{what} gives a warning.",
        on=f"{what} raises an error.",
        why="A model that relies on it is easy to get wrong.",
        keep=f"{what} becomes an error. {keep}",
    )


def _mask_flag(function: str) -> Any:
    return flag(
        since=23,
        part_of="rf_use_mask",
        off=f"rf.{function} reads the cells past a sequence's length as they are.",
        on=f"rf.{function} masks the cells past a sequence's length.",
        why="It pins the masking of one function. Where rf_use_mask is set, that wins.",
    )


class ReturnnFlags(Behavior):
    """The flags that the histories of RETURNN's two backends share."""

    if TYPE_CHECKING:  # mypy takes a helper's result for a default, and then minds the order
        _: KW_ONLY

    layer_needs_from: bool = _new_error(
        1, 'A net-dict layer without "from"', 'Add "from": "data" to each layer that lacks it.'
    )
    optimizer_must_be_named: bool = _new_error(
        2,
        "Choosing the optimizer with a key such as adam = True",
        'Name the same optimizer and its settings, as in optimizer = {"class": "adam"}.',
    )
    dot_layer_needs_axes: bool = flag(
        since=3,
        off="DotLayer takes axes by number, and has default axes.",
        on="DotLayer needs its reduced axes by name, and works out var1 and var2 itself.",
        why="The order of a tensor's axes is not fixed, so a number can name the wrong axis.",
        keep="Give each DotLayer its red1, red2, var1 and var2 by name (they were -1, -2, -2 and "
        "-1), and add the axis that add_var2_if_empty gave with an expand_dims layer.",
    )
    broadcast_must_be_allowed: bool = _new_error(
        4,
        "Combining inputs that all need broadcasting",
        "Give that layer allow_broadcast_all_sources=True, or an out_shape.",
    )
    axes_not_by_number: bool = _new_error(
        5, "Naming an axis by its number", 'Name the same axis by its Dim, or as "T" or "F".'
    )
    merge_dims_keeps_order: bool = flag(
        since=6,
        off="MergeDimsLayer merges axes in the order that the input happens to have.",
        on="MergeDimsLayer merges axes in the order given, and refuses keep_order=False.",
        why="The order of a tensor's axes is not fixed.",
        keep="List the axes of each merge_dims layer in the order that its input has today.",
    )
    axes_not_by_order: bool = _new_error(
        7,
        'Naming axes by their order, as in "static:0" or "spatial"',
        'Name the same axes by their Dim, or as in "dim:40" or "stag:time".',
    )
    conv_needs_spatial_dims: bool = _new_error(
        8,
        "A conv or pool layer with several spatial axes and no in_spatial_dims",
        "Give the layer in_spatial_dims, in the order that its input has today.",
    )
    conv_layer_channel_first: bool = flag(
        since=9,
        off="ConvLayer leaves the feature axis where its input has it.",
        on="ConvLayer may put the feature axis first.",
        why="That layout is faster on a GPU.",
        keep="Give each conv layer auto_use_channel_first=False.",
    )
    conv_layer_has_bias: bool = flag(
        since=10,
        off="ConvLayer has no bias by default.",
        on="ConvLayer has a bias by default.",
        why="The other layers with weights have one.",
        keep="Give with_bias=False to each conv layer that has neither with_bias nor bias.",
    )
    size_one_axes_differ: bool = flag(
        since=11,
        off="When inputs are combined or gathered, an axis of size 1 matches any other axis.",
        on="An axis of size 1 matches only itself, so the result can have one more axis.",
        why="Two unrelated axes could be taken for one.",
        keep="Remove each axis of size 1 that is meant to broadcast, with a squeeze layer.",
    )
    batch_norm_layer_defaults: bool = flag(
        since=12,
        off="A net-dict batch norm has momentum 0.99, and also updates outside training.",
        on="A net-dict batch norm has momentum 0.1, updates only in training and after the step, "
        "stores its parameters in another form, and needs masked_time.",
        why="The old running statistics followed little more than the last batch.",
        keep="Give each batch norm these arguments, unless it sets them: momentum=0.99, "
        "update_sample_only_in_training=False, delay_sample_update=False, param_version=0, "
        "masked_time=True.",
    )
    rec_time_dim_must_match: bool = _new_error(
        13,
        "A RecLayer whose output has another time axis than its loop",
        'Give the "output" layer of its unit the time axis of the loop.',
    )
    dot_layer_exact_dims: bool = flag(
        since=14,
        off="To work out var1 and var2, DotLayer takes axes that are merely alike for one axis.",
        on="To work out var1 and var2, DotLayer compares axes exactly.",
        why="Two unrelated axes of one size could be taken for one.",
        keep="Give each DotLayer its var1 and var2.",
    )
    train_step_read_once: bool = flag(
        since=15,
        off="A net-dict network reads the step counter each time that it needs it.",
        on="A net-dict network reads the step counter once in each step.",
        why="A read could come before or after the counter's update.",
        keep="Read network.global_train_step_var in place of network.global_train_step.",
    )
    dims_equal_by_identity: bool = flag(
        since=16,
        off="Two Dims can be equal because they have the same kind and size.",
        on="Two Dims are equal only if they are, or were declared to be, the same.",
        why="Two unrelated axes could be taken for one.",
        keep="Use one Dim object wherever two axes are meant to match.",
    )
    zoneout_lstm_output: bool = flag(
        since=17,
        off="ZoneoutLSTMCell returns its output from before the zoneout.",
        on="ZoneoutLSTMCell returns its output from after the zoneout.",
        why="That is how zoneout is defined.",
        keep="Put use_zoneout_output=False in the unit_opts of each ZoneoutLSTM.",
    )
    window_layer_axis_order: bool = flag(
        since=18,
        off="WindowLayer puts the window's axis after the axis that it slides along.",
        on="WindowLayer returns its axes in the order that is cheapest to compute.",
        why="It saves a transposition.",
        keep="Give each window layer _use_opt_dim_order=False.",
    )
    rf_att_dropout_broadcast: bool = flag(
        since=19,
        old=True,
        new=False,
        off="Attention dropout shares one mask among all sequences, heads and queries.",
        on="Attention dropout draws each weight's mask on its own.",
        why="A shared mask hides the same frames from every query. Where only "
        "rf_dropout_broadcast is set, that key decides.",
    )
    transformer_decoder_defaults: bool = flag(
        since=20,
        off="TransformerDecoder does not share, scale or drop out its input embedding by default.",
        on="TransformerDecoder shares its embedding with the logits, scales it by the root of "
        "its size, and applies dropout to it.",
        why="That is the usual Transformer.",
        keep="Give each TransformerDecoder these arguments, unless it sets them: "
        "share_embedding=False, input_embedding_scale=1.0, input_dropout=0.0.",
    )
    pad_at_sequence_end: bool = flag(
        since=21,
        off="rf.pad and PadLayer put the padding on the right at the end of the tensor.",
        on="rf.pad and PadLayer put the padding on the right at the end of each sequence.",
        why="A shorter sequence was followed by the batch's padding, not by the padding asked for.",
        keep="Give each rf.pad and each pad layer handle_dynamic_dims=False.",
    )
    tensor_is_no_bool: bool = _new_error(
        22, "Using a Tensor as a condition", "Write `if x is not None:` in place of `if x:`."
    )
    rf_use_mask: bool = flag(
        since=23,
        umbrella=True,
        off="Cells past a sequence's length are read as they are.",
        on="Cells past a sequence's length never win a max; elsewhere they are 0, and count in "
        "a mean. A max pool's outputs past the output length are 0.",
        why="A batch's padding should not reach the results. Setting this flag to false also "
        "stops rf.BatchNorm from masking, so pin the flags of the single functions instead.",
    )
    rf_use_consistent_same_padding: bool = flag(
        since=24,
        off='With a stride, the padding in front for "same" depends on the tensor\'s size.',
        on='With a stride, "same" pads half the window in front, whatever the size.',
        why="Where a sequence's windows lie should not depend on the longest one in its batch.",
    )
    rf_use_mask_conv: bool = _mask_flag("conv")
    rf_use_mask_transposed_conv: bool = _mask_flag("transposed_conv")
    rf_use_mask_pool: bool = _mask_flag("pool")
    rf_use_mask_stft: bool = _mask_flag("stft")
    rf_use_mask_window: bool = _mask_flag("window")
    rf_use_mask_scatter: bool = _mask_flag("scatter")
    rf_scatter_use_fixed_masking: bool = flag(
        since=25,
        off="rf.scatter masks its input with fill_value, which then enters the results.",
        on="rf.scatter masks its input with a neutral value, and fills only the empty cells.",
        why="A batch's padding should not reach the results.",
    )
    sharding_fix: bool = flag(
        since=26,
        off="A sharded DistributeFilesDataset shards twice: its files, and then their sequences.",
        on="A sharded DistributeFilesDataset shards only its files.",
        why="Sharding twice left most of the data unused.",
    )
    rf_module_output_keep_dtype: bool = flag(
        since=27,
        off="Under autocast, a float32 bias or scale turns a module's output into float32.",
        on="Under autocast, linear layers and norms return the type of their input.",
        why="It keeps the activations in low precision.",
    )
    rf_specaugment_num_masks_per_seq: bool = flag(
        since=28,
        off="SpecAugment takes its number of masks from the longest sequence of the batch.",
        on="SpecAugment takes its number of masks from each sequence's own length.",
        why="A short sequence in a long batch was masked too much.",
    )
    rf_conformer_conv_norm_use_mask: bool = flag(
        since=29,
        off="A Conformer's batch norm takes its statistics from padded frames too.",
        on="A Conformer's batch norm takes its statistics from real frames only.",
        why="A batch's padding should not reach the results.",
    )
    tf_native_ctc_zero_infinity: bool = flag(
        since=30,
        off="TensorFlow's native CTC loss keeps a sequence that is too short for its targets.",
        on="TensorFlow's native CTC loss is 0 for a sequence that is too short for its targets.",
        why="Such a sequence has no alignment, and so no finite loss.",
    )
    propagate_behavior_version_to_subprocs: bool = flag(
        since=31,
        off="Data-loading processes run with no behavior version set.",
        on="Data-loading processes run at the behavior version of the main process.",
        why="Code in a dataset should behave the same in any process.",
    )
    rf_moments_float32: bool = flag(
        since=32,
        off="rf.moments works in the type of its input.",
        on="rf.moments works in float32 when its input has a lower precision.",
        why="A variance can overflow float16.",
    )
    sync_complete_frac: bool = flag(
        since=33,
        off="In distributed training, each rank has its own measure of the epoch's progress.",
        on="In distributed training, the ranks agree on the epoch's progress.",
        why="A learning rate that follows the progress differed between the ranks.",
    )
    rf_moments_use_fixed_masking: bool = flag(
        since=34,
        off="rf.moments masks its mean even with use_mask=False.",
        on="rf.moments, and the batch norm that calls it, follow use_mask for the mean too.",
        why="The mean and the variance should cover the same cells.",
    )
    monotonic_data_keys: bool = flag(
        since=35,
        off="With bucket batching, the epoch's progress goes back when a bucket comes out late.",
        on="With bucket batching, the epoch's progress only goes forward.",
        why="A learning rate that follows the progress should not jump back.",
    )
    mask_padding_seqs: bool = flag(
        since=36,
        off="With static shapes, the sequences that only fill up the batch count as real ones.",
        on="With static shapes, the sequences that only fill up the batch are masked.",
        why="A batch's padding should not reach the loss.",
    )
    torch_dataloader_shard_workers: bool = flag(
        since=37,
        off="With several data-loader workers, each of them yields all the data.",
        on="With several data-loader workers, each of them yields its own share of the data.",
        why="An epoch should hold each sequence once.",
    )
    sync_at_epoch_end: bool = flag(
        since=38,
        off="In distributed training, an epoch can end with other parameters on each rank.",
        on="In distributed training, the ranks average their parameters when an epoch ends.",
        why="The checkpoint should hold what all the ranks have learned.",
    )


RAISES_ONLY = "tensor_is_no_bool"
"""A config does not show this change. It raises and changes no number, so migrate crosses it."""

OPTION_DICTS = {
    "sync_complete_frac": ("torch_distributed",),
    "mask_padding_seqs": ("torch_cuda_graph", "tf_static_shapes", "jax_static_shapes"),
    "sync_at_epoch_end": ("torch_distributed",),
}
"""The flags whose key stands inside a dict of the config, with the names of those dicts."""

OPTION_CLASSES = {
    "sharding_fix": "DistributeFilesDataset",
    "monotonic_data_keys": "BucketOrderingIterDataPipe",
}
"""The flags that are arguments of a class, which a config gives as `{"class": NAME, ...}`."""

CHECKS: dict[int, tuple[str, ...]] = {
    1: ("tf.layers.base:LayerBase.transform_config_dict",),
    2: ("tf.updater:Updater._create_default_optimizer",),
    3: ("tf.layers.basic:DotLayer.__init__", "tf.layers.basic:DotLayer.get_out_data_from_opts"),
    4: ("util.basic:validate_broadcast_all_sources",),
    5: ("tensor._tensor_extra:_TensorMixin._verify_axis_int_from_description",),
    6: (
        "tf.layers.basic:MergeDimsLayer.__init__",
        "tf.layers.basic:MergeDimsLayer.get_out_data_from_opts",
    ),
    7: ("tensor._tensor_extra:_TensorMixin._verify_axis_order_dependent",),
    8: ("tf.layers.basic:ConvLayer._check_defined_in_spatial_dims",),
    9: ("tf.layers.basic:ConvLayer.get_out_data_from_opts",),
    10: ("tf.layers.basic:ConvLayer.__init__",),
    11: (
        "tensor._tensor_extra:_TensorMixin.get_common_data",
        "tf.layers.basic:GatherLayer._get_common_input_position_axes",
    ),
    12: ("tf.layers.base:LayerBase.batch_norm",),
    13: ("tf.layers.rec:_SubnetworkRecCell.get_output",),
    14: ("tf.layers.basic:DotLayer._auto_var_axes",),
    15: ("tf.network:TFNetwork.global_train_step",),
    16: ("tensor._dim_extra:_behavior_version_handle_new_min_version_callback",),
    17: ("tf.layers.rec:ZoneoutLSTMCell.__init__",),
    18: (
        "tf.layers.basic:WindowLayer.__init__",
        "tf.layers.basic:WindowLayer.get_out_data_from_opts",
    ),
    19: ("frontend.attention:_att_dropout_broadcast_default",),
    20: ("frontend.decoder.transformer:TransformerDecoder.__init__",),
    21: (
        "frontend.array_:_pad_handle_dynamic_dims_default",
        "tf.layers.basic:PadLayer._handle_dynamic_dims_default",
    ),
    22: ("tensor._tensor_op_overloads:_TensorOpOverloadsMixin.__bool__",),
    23: (
        "frontend.conv:conv",
        "frontend.conv:transposed_conv",
        "frontend.conv:pool",
        "frontend.signal:stft",
        "frontend.array_:window",
        "frontend.array_:scatter",
    ),
    24: ("frontend.conv:_should_use_consistent_same_padding",),
    25: ("frontend.array_:_should_use_scatter_fixed_fill_value",),
    26: ("datasets.distrib_files:DistributeFilesDataset._fixed_sub_dataset_sharding",),
    27: ("frontend._utils:should_module_output_keep_dtype",),
    28: ("frontend.audio.specaugment:_should_use_num_masks_per_seq",),
    29: ("frontend.encoder.conformer:conv_norm_use_mask_default",),
    30: ("tf.native_op:_ctc_zero_infinity_default",),
    31: ("config:SubProcCopyGlobalConfigPreInitFunc.__init__",),
    32: ("frontend.normalization:_moments_float32",),
    33: ("torch.distributed:DistributedContext.__init__",),
    34: ("frontend.normalization:_moments_use_fixed_masking",),
    35: ("torch.data.pipeline:BucketOrderingIterDataPipe.__init__",),
    36: (
        "torch.util.graph_capture:GraphCapturedTrainStep.__init__",
        "tf.engine_rf:_static_shapes_opts_from_config",
        "jax.engine:_static_shapes_opts_from_config",
    ),
    37: ("torch.data.returnn_dataset_wrapper:ReturnnDatasetIterDataPipe.__init__",),
    38: ("torch.distributed:DistributedContext.__init__",),
}
"""For each version, the functions of RETURNN that check for it, as `module:function`."""
