"""The changes to ONNX Runtime's convs and pools. The runtime itself has no switches for them."""

from behavior_versions import change, flag
from rfpad.histories.base import Behavior


class OnnxRuntimeFlags(Behavior):
    """The flags of the history `onnxruntime`, which its planner's functions read."""

    merged_max_ignore_zeros: bool = flag(
        since="1.17",
        off="The zeros of a Pad node can win the max that follows it.",
        on="If the optimizer merges a Pad node into a max, its zeros can no longer win.",
        why="The optimizer began to merge the two nodes.",
        later=[change(since="1.32", new=False, why="The merge could change the result.")],
    )
    merged_mean_ignore_zeros: bool = flag(
        since="1.19",
        off="The zeros of a Pad node count in the mean that follows it.",
        on="If the optimizer merges a Pad node into a mean without count_include_pad, its zeros "
        "no longer count.",
        why="The optimizer began to merge the two nodes.",
        later=[change(since="1.21", new=False, why="The merge now turns count_include_pad on.")],
    )
    conv_same_crop_less: bool = flag(
        since="1.20",
        off="A conv with auto_pad SAME_* whose stride exceeds its kernel skips about half of the "
        "unused cells at the input's start.",
        on="Such a conv skips half of one cell fewer, so its windows can start one cell earlier.",
        why="The rounding of a negative padding changed.",
    )
    ceil_mode_drop_empty_window: bool = flag(
        since="1.21",
        off="With ceil_mode, a pool keeps a last window that starts past the input. "
        "Its value is nonsense.",
        on="With ceil_mode, a pool drops a last window that starts past the input.",
        why="The ONNX standard and torch drop that window.",
    )
    pool_short_input_one_window: bool = flag(
        since="1.21",
        off="Without ceil_mode, a pool whose padded input is shorter than its window has no "
        "outputs.",
        on="Such a pool has one output, if the input is short by less than the stride.",
        why="The number of outputs is now computed with integers, which round towards 0.",
    )
    opset19_mean_ignore_overhang: bool = flag(
        since="1.21",
        off="From opset 19, a mean with count_include_pad divides by the whole kernel.",
        on="From opset 19, such a mean leaves out the cells that hang over the padding.",
        why="Those cells are neither input nor padding.",
    )
    opset19_mean_own_padding: bool = flag(
        since="1.25",
        off="From opset 19, a mean over 2 or 3 axes takes the end of its padding from another "
        "axis when it leaves out the overhang.",
        on="Each axis ends with its own padding.",
        why="The list of pads was read in the wrong order.",
    )
    opset19_mean_blocked_layout: bool = flag(
        since="1.25",
        off="From opset 19, a mean is never moved to the blocked channel layout.",
        on="On x86, a 2-D mean of any opset can be moved to the blocked channel layout, whose "
        "kernel counts the overhang.",
        why="The graph optimizer was extended to newer opsets.",
    )
    conv_transpose_check_output_padding: bool = flag(
        since="1.27",
        off="A transposed conv accepts any output_padding.",
        on="It raises for an output_padding that is below neither its stride nor its dilation.",
        why="The result could hold arbitrary numbers.",
    )
    conv_transpose_check_input_size: bool = flag(
        since="1.28",
        off="A dilated transposed conv accepts an output_padding that is not below its stride.",
        on="It raises for such an output_padding.",
        why="The result could hold arbitrary numbers.",
    )
    mean_ignore_overhang: bool = flag(
        since="1.29",
        off="Below opset 19, and in the blocked layout, a mean with ceil_mode and "
        "count_include_pad divides by the whole kernel.",
        on="Every mean with ceil_mode leaves out the cells that hang over the padding.",
        why="The result should not depend on the opset.",
    )
    pool_refuse_negative_padding: bool = flag(
        since="1.30",
        off="A pool with auto_pad SAME_* skips cells at sizes where it needs less than no padding.",
        on="At those sizes it raises, if it is a mean below opset 19, or a float max without "
        "dilation or indices.",
        why="The vectorized kernel now checks its padding.",
    )
