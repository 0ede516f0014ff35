"""Where torch_npu's operators differ from PyTorch's, as one table.

Each row was read in the source that its comment names, in Ascend/op-plugin or hicann/ops-nn of
August 2026. No NPU has confirmed them. Functions are named, and live in
`frameworks/torch_npu_ops.py`, so that a reader of files needs no PyTorch.
"""

from typing import NamedTuple


class NpuConvention(NamedTuple):
    cpu_form: str | None = None  # computes the operator's first results
    translation: str | None = None  # turns the device's results into PyTorch's
    departure: tuple[str, str] | None = None  # a cause, and what the device computes instead
    seed_outputs: tuple[int, ...] = ()  # dropout's, which are uninitialised when it is off


NPU_CONVENTIONS = {
    # Their pages in docs/zh/custom_APIs.
    "npu.npu_rms_norm": NpuConvention("rms_norm"),
    "npu.npu_rotary_mul": NpuConvention("rotary_mul"),
    "npu.npu_swiglu": NpuConvention("swiglu"),
    # op_plugin_functions.yaml tags it as random, which it is only if `keep_prob` is under 1.
    "npu.npu_fusion_attention": NpuConvention("fusion_attention"),
    "npu.npu_fusion_attention_grad": NpuConvention("fusion_attention_grad"),
    # ScaledDotProductAttentionKernelNpuOpApi.cpp calls it on chips before the 950.
    # FlashAttentionKernelNpuOpApi.cpp returns its seed and offset as tensors.
    "npu.npu_fusion_attention_v3": NpuConvention("fusion_attention", seed_outputs=(4, 5)),
    "npu.npu_fusion_attention_grad_v3": NpuConvention("fusion_attention_grad"),
    "npu.npu_fused_infer_attention_score": NpuConvention("infer_attention"),
    # aclnnBatchNorm.md: `saveInvstd` holds the variance, except on the 950.
    **dict.fromkeys(
        ("aten.native_batch_norm", "aten._native_batch_norm_legit"),
        NpuConvention(translation="batch_norm_results"),
    ),
    "aten.native_batch_norm_backward": NpuConvention("batch_norm_backward"),
    # torch_npu-npu_gelu.md: PyTorch's own GELU ignores `approximate`, and uses tanh.
    "aten.gelu": NpuConvention(departure=("gelu_form", "tanh_gelu")),
    "aten.gelu_backward": NpuConvention(departure=("gelu_form", "tanh_gelu_backward")),
    # derivatives.yaml sends matmul's gradients here, and the CPU has no such kernel.
    # MatmulBackwardKernelNpuOpApi.cpp leaves the sum over broadcast axes to autograd.
    "aten.matmul_backward": NpuConvention("matmul_backward", "matmul_gradients"),
    # MaxPool2dWithIndicesKernelNpuOpApi.cpp: the indices are an int8 mask, or else int32.
    "aten.max_pool2d_with_indices": NpuConvention(translation="max_pool_results"),
    "aten.max_pool2d_with_indices_backward": NpuConvention("max_pool_backward"),
}
