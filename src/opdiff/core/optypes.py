"""Operator types and their traits, as one table, by exact name.

The names are Ascend IR's, ONNX's, TensorFlow's, Caffe's and those of PyTorch's modules. A type
that is not listed has no traits, and is treated with the most caution.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntFlag, auto
from functools import cache, reduce
from operator import or_
from typing import TYPE_CHECKING


class Trait(IntFlag):
    """Test with `&`. Combined, traits are plain integers: an enum's operators are far slower."""

    if not TYPE_CHECKING:
        __and__ = __rand__ = int.__and__
        __or__ = __ror__ = int.__or__
        __invert__ = int.__invert__

    NONE = 0
    INPUT = auto()  # it stands for a model input
    SOURCE = auto()  # its result is not fixed by its inputs, which may be a mere shape or handle
    RANDOM = auto()
    DROPS = auto()  # random in training, and a copy in inference
    MEASURES = auto()  # it reads only its input's shape
    BY_REFERENCE = auto()  # it hands on a place, whose contents change by design
    UPDATES = auto()  # it is an optimiser's step
    ALTERS_IN_PLACE = auto()  # frameworks run it in place, and it changes every tensor
    EMPTY = auto()  # its result is new memory, which may hold anything
    NESTS = auto()  # it runs a graph of its own, whose inner results no dump or draw reaches
    FILLS = auto()  # its first input is only a place to write to, or a shape

    MOVES = auto()  # its result holds nothing but its inputs' values
    RESHAPES = auto()  # all of them, in the same order
    PICKS = auto()  # only some of them
    CONVERTS = auto()  # in another dtype
    JOINS = auto()  # of several inputs, side by side
    RESAMPLES = auto()  # it resizes an image
    SLIDES = auto()  # a window moves along the axes after its channels
    KEEPS_VALUES = auto()  # by their size, it picks among its inputs' values, or changes a sign

    MATRIX = auto()  # it runs on a matrix unit, which may round float32 to 10 bits
    APPROXIMATED = auto()  # by a polynomial, a table or a reciprocal, so its error can be one-sided
    NEAR_ONE = auto()  # its tails come from a sum near 1, so their error is absolute

    # How error passes through it.
    GENTLE = auto()  # its slope is about 1 at most, so absolute error does not grow
    SUMS = auto()  # the errors of many elements add up
    EXPONENTIAL = auto()  # absolute error becomes relative error
    HIDES_EXP = auto()  # by the textbook, it is the logarithm of a sum of exponentials
    LOCATES = auto()  # an input holds coordinates, whose error grows with the picture's size
    NORMALISES = auto()  # only its input's spread counts, not the mean
    UNCENTRED = auto()  # but this norm does not subtract the mean
    BY_PLANE = auto()  # and this one takes each channel of each sample alone

    # The least change in its inputs can change its result entirely.
    THRESHOLD = auto()  # it compares, or rounds to whole numbers
    RANKS = auto()  # its last result is the indices of the best scores
    SUPPRESSES = auto()  # it selects boxes
    ROUTES = auto()  # it sends a gradient to the largest of some values
    CHOOSES = THRESHOLD | RANKS | SUPPRESSES | ROUTES

    CARRIES_MASK = auto()  # hugely negative values pass through it
    IGNORES_MASK = auto()  # and end here, where their size no longer matters


def _aten(names: str) -> str:
    return " ".join(f"aten.{name}" for name in names.split())


_T, _NONE = Trait, Trait.NONE
_ROWS: tuple[tuple[Trait, str], ...] = (
    (_T.INPUT, "Data AippData RefData Aipp Placeholder Input"),
    (_T.INPUT | _T.SOURCE, "GetNext DynamicGetNext DynamicGetNextV2 IteratorGetNext"),
    (
        _T.SOURCE,
        """QueueDequeue QueueDequeueV2 QueueDequeueMany QueueDequeueManyV2 QueueDequeueUpTo
        QueueDequeueUpToV2 OutfeedDequeueOp Recv _Recv HcomReceive""",
    ),
    (
        _T.SOURCE | _T.RANDOM,
        """Bernoulli DropOutGenMask DropOutGenMaskV3 DropOutGenMaskV4 DSAGenBitMask DSARandomNormal
        DSARandomTruncatedNormal DSARandomUniform Multinomial MultinomialWithReplacement
        ParameterizedTruncatedNormal RandomChoiceWithMask RandomCrop RandomGamma RandomNormal
        RandomNormalLike RandomPoisson RandomPoissonV2 RandomShuffle RandomStandardNormal
        RandomUniform RandomUniformInt RandomUniformLike Randperm RngReadAndSkip RngSkip
        SampleDistortedBoundingBox SampleDistortedBoundingBoxV2 SampleDistortedBoundingBoxExt2
        StatefulStandardNormal StatefulStandardNormalV2 StatefulTruncatedNormal StatefulUniform
        StatefulUniformFullInt StatefulUniformInt TruncatedNormal""",
    ),
    (
        _T.DROPS,
        """AlphaDropout DropOutDoMask DropOutDoMaskV3 DropOutDoMaskV3D Dropout Dropout1d Dropout2d
        Dropout3d DropoutV2 DropoutV3 DropPath DropoutBackward""",
    ),
    (
        _T.SOURCE | _T.RANDOM,  # seeded, but each device may have its own generator
        """StatelessBernoulli StatelessDropOutGenMask StatelessMultinomial StatelessRandomNormal
        StatelessRandomNormalV2 StatelessRandomUniform StatelessRandomUniformV2
        StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessTruncatedNormal
        StatelessTruncatedNormalV2""",
    ),
    (_T.UPDATES, "OptimizerStep"),
    (_T.MEASURES, "Shape ShapeN Size Rank"),
    # PyTorch's functions, as msprobe names them.
    (
        _T.EMPTY | _T.FILLS,
        "empty empty_like empty_strided empty_with_format new_empty new_empty_strided",
    ),
    (
        _T.FILLS,
        """_all_gather_base _reduce_scatter_base all_gather_into_tensor all_to_all_single broadcast
        copy_ fill_ full_like irecv new_full new_ones new_zeros ones_like recv
        reduce_scatter_tensor zero_ zeros_like""",
    ),
    (
        _T.SOURCE | _T.RANDOM,
        """bernoulli bernoulli_ exponential_ multinomial normal normal_ rand rand_like randint
        randint_like randn randn_like randperm uniform_""",
    ),
    (_T.DROPS, "dropout dropout1d dropout2d dropout3d native_dropout"),
    (
        _T.MATRIX,
        """__matmul__ addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        einsum linear matmul mm npu_fusion_attention npu_fusion_attention_v3
        npu_fused_infer_attention_score npu_grouped_matmul scaled_dot_product_attention""",
    ),
    (_T.EXPONENTIAL, "exp softmax"),
    (_T.THRESHOLD, "__eq__ __ge__ __gt__ __le__ __lt__ __ne__ ceil floor round sign"),
    (_T.RANKS, "argmax argmin argsort sort topk"),
    (
        _T.BY_REFERENCE,
        """Variable VariableV2 RefData RefEnter RefExit RefIdentity RefMerge RefNextIteration
        RefSwitch Assign AssignAdd AssignSub AssignVariableOp AssignAddVariableOp
        AssignSubVariableOp ScatterAdd ScatterDiv ScatterMax ScatterMin ScatterMul ScatterSub
        ScatterUpdate ScatterNdAdd ScatterNdSub ScatterNdUpdate Merge StreamMerge Switch SwitchN
        Enter NextIteration""",
    ),
    (
        _T.BY_REFERENCE | _T.UPDATES,
        " ".join(
            f"{prefix}Apply{name}{form}"
            for name in """AdaMax Adadelta Adagrad AdagradDA AdagradV2 Adam AdamV2 AdamW
            AdamWithAmsgrad AddSign CenteredRMSProp Ftrl FtrlV2 GradientDescent KerasMomentum
            Momentum PowerSign ProximalAdagrad ProximalGradientDescent RMSProp""".split()  # noqa: SIM905
            for prefix in ("", "Sparse", "Resource")
            for form in ("", "D")
        ),
    ),
    (
        _T.MOVES | _T.RESHAPES,
        """ExpandDims Flatten FlattenV2 Identity MemcpyAsync Reshape Squeeze SqueezeV2 SqueezeV3
        TransData TransDataRNN Unflatten Unsqueeze UnsqueezeV2 UnsqueezeV3""",
    ),
    (_T.MOVES | _T.RESHAPES | _T.CONVERTS, "Cast CastLike"),
    (_T.MOVES | _T.JOINS, "Concat ConcatD ConcatV2 ConcatV2D"),
    (_T.LOCATES, "GridSample GridSampler2D GridSampler3D aten.grid_sampler_2d"),
    (
        _T.RESAMPLES | _T.SLIDES,
        """Interp Resize ResizeBilinear ResizeBilinearV2 ResizeBilinearV2D ResizeD
        ResizeNearestNeighbor ResizeNearestNeighborV2 ResizeNearestNeighborV2D Upsample""",
    ),
    (
        _T.SLIDES,
        """AveragePool AvgPool AvgPool1d AvgPool2d AvgPoolV2 Conv Conv1d Conv2D Conv2d ConvTranspose
        ConvTranspose1d ConvTranspose2d Convolution Deconvolution GridSample LpPool MaxPool
        MaxPool1d MaxPool2d MaxPoolV3 Pooling RoiAlign""",
    ),
    (
        _T.MOVES,
        """BroadcastTo BroadcastToD DepthToSpace Expand ExpandD Pack Permute PixelShuffle
        SpaceToDepth Tile TileD Transpose TransposeD""",
    ),
    (
        _T.MOVES | _T.PICKS,
        """Gather GatherElements GatherND GatherNd GatherV2 GatherV2D Embedding Slice SliceD Split
        SplitD SplitV SplitVD StridedSlice StridedSliceD StridedSliceV2 StridedSliceV3 Unpack Select
        SelectV2 Where""",
    ),
    (
        _T.MATRIX,
        """BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv Conv1d Conv1D Conv2D Conv2d Conv3D Conv3d
        Conv2DBackpropFilter Conv2DBackpropFilterD Conv2DBackpropInput Conv2DBackpropInputD
        Conv2DTranspose Conv2DTransposeD Conv3DBackpropFilterD Conv3DBackpropInputD Conv3DTransposeD
        ConvTranspose ConvTranspose1d ConvTranspose2d ConvTranspose3d Convolution Deconvolution
        DepthwiseConv2D DepthwiseConv2dNative DepthwiseConv2DBackpropFilterD
        DepthwiseConv2DBackpropInputD Einsum FullyConnection Gemm GEMM InnerProduct Linear MatMul
        MatMulV2 MatMulV3 Conv1dBackward Conv2dBackward Conv3dBackward ConvTranspose2dBackward
        LinearBackward Gradient""",
    ),
    (_T.MATRIX | _T.APPROXIMATED, "CommonGRU CommonLSTM DynamicGRUV2 DynamicRNN GRU LSTM RNN"),
    (
        _T.MATRIX | _T.APPROXIMATED | _T.EXPONENTIAL | _T.IGNORES_MASK,
        """Attention FlashAttentionScore FusedInferAttentionScore IncreFlashAttention
        MultiHeadAttention MultiheadAttention PromptFlashAttention""",
    ),
    (
        _T.APPROXIMATED | _T.EXPONENTIAL | _T.IGNORES_MASK,
        "Softmax SoftmaxV2 ScaledMaskedSoftmax MoeGatingTopKSoftmax",
    ),
    (_T.APPROXIMATED | _T.NEAR_ONE | _T.GENTLE | _T.IGNORES_MASK, "LogSoftmax LogSoftmaxV2"),
    (_T.APPROXIMATED | _T.EXPONENTIAL, "Exp"),
    (_T.HIDES_EXP, "LogSoftmax LogSoftmaxV2 ReduceLogSumExp Softplus SoftplusV2"),
    (_T.APPROXIMATED, "Div Pow Power RealDiv Reciprocal Rsqrt Sqrt Tan"),
    (_T.APPROXIMATED | _T.NEAR_ONE, "Log"),
    (
        _T.APPROXIMATED | _T.NEAR_ONE | _T.GENTLE,
        """Cos Elu ELU Erf FastGelu FastGeluV2 GELU GELUActivation Gelu GeluV2 HardSigmoid HardSwish
        Hardsigmoid Hardswish Mish NewGELUActivation Sigmoid SiLU SiLUActivation Silu Sin Softplus
        SoftplusV2 Swish TanH Tanh""",
    ),
    (
        _T.APPROXIMATED | _T.NORMALISES,
        """GroupNorm GroupNormalization InstanceNorm InstanceNorm2d InstanceNormalization LayerNorm
        LayerNormV3 LayerNormV4 LayerNormalization RMSNorm RMSNormalization RmsNorm""",
    ),
    (_T.UNCENTRED, "RMSNorm RMSNormalization RmsNorm"),
    (_T.BY_PLANE, "InstanceNorm InstanceNorm2d InstanceNormalization"),
    (
        _T.APPROXIMATED | _T.ALTERS_IN_PLACE,
        """BatchNorm BatchNorm1d BatchNorm2d BatchNorm3d BatchNormalization BNInfer BNInference
        BNInferenceD BNTrainingUpdate FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3""",
    ),
    (
        _T.ALTERS_IN_PLACE,
        """Add AddV2 Bias BiasAdd Eltwise Elu ELU LeakyRelu PRelu PReLU Scale Sigmoid SiLU Silu
        Swish TanH Tanh""",
    ),
    (
        _T.GENTLE,
        """Abs Add AddN Adds AddV2 AdaptiveAvgPool2d AveragePool AvgPool AvgPool2d AvgPoolV2 BiasAdd
        Clip ClipByValue Eltwise GlobalAveragePool LeakyRelu LeakyReLU MaskedFill Max Maximum
        MaxPool MaxPool2d MaxPoolV3 Mean Min Minimum Neg Pooling ReduceMax ReduceMaxD ReduceMean
        ReduceMeanD ReduceMin ReduceMinD ReLU ReLU6 Relu Relu6 Select SelectV2 Sub Where""",
    ),
    (
        _T.KEEPS_VALUES,
        """Abs Clip ClipByValue GlobalMaxPool MaskedFill Max Maximum MaxPool MaxPool2d MaxPoolV3 Min
        Minimum Neg ReduceMax ReduceMaxD ReduceMin ReduceMinD ReLU ReLU6 Relu Relu6 Select SelectV2
        Where""",
    ),
    (_T.GENTLE, "AscendAntiQuant AscendQuant DequantizeLinear QuantizeLinear"),
    (_T.GENTLE | _T.SUMS, "BiasAddGrad CumSum Cumsum CumsumD ReduceSum ReduceSumD Sum"),
    (_T.SUMS, "Gradient"),
    (_T.NESTS, "Case If Loop Scan StatelessCase StatelessIf StatelessWhile While"),
    (
        _T.THRESHOLD,
        """Ceil Equal Hardshrink Shrink ThresholdedRelu Floor FloorDiv FloorMod Greater GreaterEqual
        GreaterOrEqual IsInf Less LessEqual LessOrEqual Mod NonZero NotEqual Rint Round Sign Trunc
        LeakyReluGrad LeakyReLUBackward Relu6Grad ReLU6Backward ReluGrad ReluGradV2 ReLUBackward""",
    ),
    (
        _T.RANKS | _T.IGNORES_MASK,
        "ArgMax ArgMaxD ArgMaxV2 ArgMaxWithK Sort TopK TopKD TopKV2 TopKV2D MoeGatingTopKSoftmax",
    ),
    (_T.RANKS, "ArgMin ArgMinD"),
    (
        _T.SUPPRESSES,
        """BatchMultiClassNonMaxSuppression CombinedNonMaxSuppression DetectionOutput
        FSRDetectionOutput GenerateBoundingBoxProposals NMSWithMask NonMaxSuppression
        NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5
        NonMaxSuppressionV6 NonMaxSuppressionV7 Proposal ProposalD SSDDetectionOutput
        YoloV2DetectionOutput YoloV2DetectionOutputD YoloV3DetectionOutput YoloV3DetectionOutputD
        YoloV3DetectionOutputV2 YoloV3DetectionOutputV2D YoloV5DetectionOutput""",
    ),
    (
        _T.ROUTES,
        """Hardmax ArgMaxWithValue ArgMinWithValue MaxPool1dBackward MaxPool2dBackward
        MaxPool3dBackward MaxPool3DGrad MaxPoolGrad MaxPoolGradWithArgmax MaxPoolGradWithArgmaxV1
        MaxPoolGradWithArgmaxV2 MaxPoolV3Grad MaxPoolWithArgmax MaxPoolWithArgmaxV1
        MaxPoolWithArgmaxV2""",
    ),
    (
        _T.CARRIES_MASK,
        """Add AddN Adds AddV2 ConstantOfShape Div Fill FillD Fills MaskedFill Max Maximum Mul Muls
        RealDiv Select SelectV2 Sub Trilu Triu Where""",
    ),
    # PyTorch's own operators, as its dispatcher names them.
    (
        _T.MOVES,
        _aten("""_unsafe_view cat clone constant_pad_nd embedding flip gather index index_select
        masked_fill repeat roll select_backward slice_backward stack tril triu where"""),
    ),
    (_T.MOVES | _T.CONVERTS, _aten("_to_copy copy")),
    (
        _T.MATRIX,
        _aten("""_convolution _grouped_mm _scaled_mm addbmm addmm addmv baddbmm bmm conv1d conv2d
        conv3d convolution convolution_backward dot linear linear_backward matmul matmul_backward mm
        mv"""),
    ),
    (
        _T.MATRIX | _T.APPROXIMATED,
        _aten("""_native_multi_head_attention _transformer_encoder_layer_fwd mkldnn_rnn_layer
        mkldnn_rnn_layer_backward scaled_dot_product_attention""")
        + " ".join(
            f" aten._scaled_dot_product_{kind}{direction}"
            for kind in (
                "flash_attention",
                "flash_attention_for_cpu",
                "efficient_attention",
                "cudnn_attention",
            )
            for direction in ("", "_backward")
        )
        + """ npu.npu_fusion_attention npu.npu_fusion_attention_v2 npu.npu_fusion_attention_v3
        npu.npu_fusion_attention_grad npu.npu_fusion_attention_grad_v2
        npu.npu_fusion_attention_grad_v3 npu.npu_fused_infer_attention_score
        npu.npu_fused_infer_attention_score_v2 npu.npu_incre_flash_attention
        npu.npu_prompt_flash_attention npu.npu_ffn npu.npu_grouped_matmul npu.npu_quant_matmul""",
    ),
    (
        _T.APPROXIMATED,
        _aten("""_safe_softmax _softmax div exp native_batch_norm native_group_norm
        native_layer_norm pow reciprocal rsqrt sqrt gelu_backward silu_backward""")
        + " npu.npu_rms_norm npu.npu_swiglu",
    ),
    (
        _T.APPROXIMATED | _T.NEAR_ONE,
        _aten("""_log_softmax cos erf gelu log sigmoid silu sin softplus tanh"""),
    ),
    (
        _T.THRESHOLD,
        _aten("""ceil eq floor floor_divide ge gt hardtanh_backward le leaky_relu_backward lt ne
        round sign threshold_backward trunc"""),
    ),
    (_T.RANKS, _aten("argmax argmin argsort kthvalue sort topk")),
    (_T.ROUTES, _aten("max max_pool2d_with_indices max_pool3d_with_indices min")),
)


@cache
def _table() -> dict[str, Trait]:
    table: dict[str, Trait] = {}
    for trait, names in _ROWS:
        for name in names.split():
            table[name] = table.get(name, Trait.NONE) | trait
    return table


def traits(type_name: str) -> Trait:
    return _table().get(type_name, _NONE)


def traits_of_any(type_names: Iterable[str]) -> Trait:
    """What a fusion of these types can do."""
    return reduce(or_, map(traits, type_names), Trait.NONE)
