"""torch_npu's operators on a CPU, with their real schemas, computed by PyTorch and autograd."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.pytorch.models import aten, nn, torch

_HEADS = "Tensor query, Tensor key, Tensor value"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_BAND = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647"
_FORWARD = f"""({_HEADS}, int head_num, str input_layout, {_MASKS}, float scale=1., {_BAND},
    int inner_precise=0, int[]? prefix=None, Tensor? actual_seq_qlen=None,
    Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False,
    str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"""
_BACKWARD = f"""({_HEADS}, Tensor dy, int head_num, str input_layout, *, {_MASKS},
    Tensor? softmax_max=None, Tensor? attention_in=None, float scale_value=1., {_BAND},
    Tensor? seed=None, int sparse_mode=0) -> (Tensor, Tensor, Tensor, Tensor)"""
_INFER = f"""({_HEADS}, *, Tensor? atten_mask=None, int num_heads=1, float scale=1.,
    str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0) -> (Tensor, Tensor)"""


def attended(query, key, value, seen=None, scale=0.3):
    """With the axes B, N, S and D. By default each query sees itself and the keys before it."""
    wide = (x.float() for x in (query, key, value))
    return nn.functional.scaled_dot_product_attention(
        *wide, seen, is_causal=seen is None, scale=scale, enable_gqa=True
    ).to(query.dtype)


def gradients(function, inputs, received):
    """On a thread of its own, as autograd is off inside an operator."""

    def differentiated():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, received)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(differentiated).result()


@contextmanager
def fused_attention():
    """Causal attention in the layout BNSD, whatever the other arguments say."""

    def forward(query, key, value, *others):
        leftovers = (torch.rand(2, 4, 6, 8) for _ in range(3))
        return attended(query, key, value), *leftovers, *torch.randint(1 << 60, (2, 1))

    def backward(query, key, value, received, *others, **named):
        return *gradients(attended, (query, key, value), received), torch.empty(0)

    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        for name, schema, kernel, tags in (
            ("fusion_attention", _FORWARD, forward, [torch.Tag.nondeterministic_seeded]),
            ("fusion_attention_v3", _FORWARD, forward, []),
            ("fusion_attention_grad", _BACKWARD, backward, []),
            ("fusion_attention_grad_v3", _BACKWARD, backward, []),
            ("fused_infer_attention_score", _INFER, lambda *x, **_: forward(*x)[:2], []),
        ):
            library.define(f"npu_{name}{schema}", tags=tags)
            library.impl(f"npu_{name}", kernel, "CPU")
        yield torch.ops.npu


@contextmanager
def matmul_backward():
    def kernel(received, left, right, wanted):
        """It leaves the sum over broadcast axes to autograd."""
        found = received @ right.mT, left.mT @ received
        return tuple(x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("matmul_backward", kernel, "CPU")
        yield


class OlderChip(torch.utils._python_dispatch.TorchDispatchMode):
    """BatchNorm saves the variance, GELU uses tanh, and max-pool keeps indices of `dtype`."""

    def __init__(self, dtype=torch.int8):
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        operator, args = function.overloadpacket, list(args)
        if operator in (aten.gelu, aten.gelu_backward):
            return function(*args, approximate="tanh")
        if operator is aten.native_batch_norm_backward:
            args[6] = (args[6] + args[8]).rsqrt()
        if operator is aten.max_pool2d_with_indices_backward:
            args[7] = self.indices
        result = function(*args, **(kwargs or {}))
        if operator is aten.native_batch_norm:
            return *result[:2], args[0].float().var((0, 2, 3), correction=0).to(result[2].dtype)
        if operator is aten.max_pool2d_with_indices:
            self.indices, mask = result[1], torch.ones(*args[0].shape[:2], 4, 64)
            return result[0], (mask if self.dtype is torch.int8 else result[1]).to(self.dtype)
        return result
