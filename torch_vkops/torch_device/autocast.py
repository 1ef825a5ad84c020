"""Autocast on the Vulkan device, with CUDA's rules.

torch has no autocast state or dispatch key for `vulkan`, so we borrow those of the IPU device type, on which Dynamo
already guards. Our tensors do not carry that key. A thread that turns autocast on adds it to all its calls instead, so
it also reaches fake tensors, and costs nothing while autocast is off.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.registration import ON_PRIVATEUSE1

if TYPE_CHECKING:
    from torch_vkops.runtime.logical import Context

_C: Any = torch._C
STATE = "privateuseone" if ON_PRIVATEUSE1 else "ipu"  # the device type whose state we use
_KEY_NAME = "AutocastPrivateUse1" if ON_PRIVATEUSE1 else "AutocastIPU"
_KEY = _C._dispatch_key_parse(_KEY_NAME)
_lock = threading.Lock()
suspended = functools.partial(_C._ExcludeDispatchKeyGuard, _C.DispatchKeySet(_KEY))  # a context with our autocast off

_LOW_PRECISION = """
    _convolution _convolution.deprecated addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot
    linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
    cosine_embedding_loss cosine_similarity dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss
    huber_loss kl_div l1_loss layer_norm linalg_matrix_sqrth log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim
    nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal
    renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
# `F.interpolate` calls these overloads, which our kernels take before they reach those above.
_FLOAT32 += " ".join(f"{name}.vec" for name in _FLOAT32.split() if "upsample" in name)
_FLOAT32_RESULT = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod prod.dim_int
    softmax.int sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
_TORCHVISION = "deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool"


def call_without(kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a kernel with our autocast off. It asks first, since that takes less time than suspending does."""
    if not _C.is_autocast_enabled(STATE):
        return kernel(*args, **kwargs)
    with suspended():
        return kernel(*args, **kwargs)


def _is_eligible(value: Any) -> bool:
    return tensors.is_ours(value) and value.is_floating_point() and value.dtype != torch.float64


def _cast(value: Any, to: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_cast(item, to) for item in value)
    return value.to(to) if _is_eligible(value) else value


def _cast_weight(weight: torch.Tensor, to: torch.dtype) -> torch.Tensor:
    """Casts a parameter, and keeps the copy among its packed copies, which any write or a lack of memory drops."""
    buffer, offset = tensors.locate(weight)
    copies: dict[object, Any] = buffer.packed or {}
    key = to, offset, weight.shape, weight.stride(), weight.dtype
    if key not in copies:
        copies[key], buffer.packed = weight.to(to), copies
    return copies[key]


def forget_weights(context: "Context") -> None:
    """Drops the copies that `_cast_weight` has made. The other packed copies are buffers, not tensors."""
    with context.lock:
        for buffer in context.allocator.buffers():
            if buffer.packed:
                buffer.packed = {key: copy for key, copy in buffer.packed.items() if not isinstance(copy, torch.Tensor)}


def _in_low_precision(operator: Any, *args: Any, **kwargs: Any) -> Any:
    to = _C.get_autocast_dtype(STATE)
    cached = torch.is_autocast_cache_enabled() and not internals.intercepted(args, kwargs) and not _C._is_tracing()

    def cast(value: Any) -> Any:
        is_weight = cached and type(value) is torch.nn.Parameter and value.dtype != to and _is_eligible(value)
        return _cast_weight(value, to) if is_weight else _cast(value, to)

    return operator(*map(cast, args), **kwargs)


def _with_quantized_weights(operator: Any, input: Any, weight: Any, scales: Any, *args: Any, **kwargs: Any) -> Any:
    """As `_in_low_precision`, but scales keep their dtype."""
    return _in_low_precision(lambda x, *rest: operator(x, weight, scales, *rest, **kwargs), input, *args)


def _in_float32(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator(*_cast(args, torch.float32), **kwargs)


def _with_float32_result(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Sets an operator's `dtype` argument, unless the caller has."""
    has_dtype = kwargs.get("dtype") or any(isinstance(item, torch.dtype) for item in args)
    if has_dtype or not _is_eligible(args[0]):
        return operator(*args, **kwargs)
    return operator(*args, **kwargs | {"dtype": torch.float32})


def _in_widest(operator: Any, *args: Any, **kwargs: Any) -> Any:
    dtypes = {item.dtype for item in args if _is_eligible(item)}
    return operator(*(_cast(args, torch.float32) if len(dtypes) > 1 else args), **kwargs)


def _as_torchvision_does(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes in fp32, and gives floating results the dtype of the first argument."""
    return _cast(_in_float32(operator, *args, **kwargs), args[0].dtype)


# The rule for each operator, by its full name. A rule takes the operator and its arguments, and calls it.
RULES: dict[str, Callable[..., Any]] = {
    f"{namespace}::{name}": rule
    for namespace, names, rule in (
        ("aten", _LOW_PRECISION, _in_low_precision),
        ("aten", _FLOAT32, _in_float32),
        ("aten", _FLOAT32_RESULT, _with_float32_result),
        ("aten", _WIDEST, _in_widest),
        ("vkops", "quantized_linear", _with_quantized_weights),
        ("torchvision", _TORCHVISION, _as_torchvision_does),
    )
    for name in names.split()
}


def _kernel(name: str) -> Callable[..., Any]:
    """Returns an operator's autocast kernel. It looks the operator up late, since torchvision may not be imported."""
    rule, find = RULES[name], functools.cache(lambda: torch._library.utils.lookup_op(name))

    @internals.untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with suspended():
            return rule(find(), *args, **kwargs)

    return kernel


@functools.cache
def _register() -> dict[str, torch.library.Library]:
    """Registers the kernels, and returns the libraries that own them."""
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("_", "aten", "torchvision", "vkops")}
    libraries["_"].fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for name in RULES:
        libraries[name.partition("::")[0]].impl(name, _kernel(name), _KEY_NAME)
    return libraries


def set_enabled(enabled: bool) -> None:
    """Turns autocast on or off for this thread. Turning it off excludes the key, which outranks including it."""
    if enabled:
        with _lock:
            _register()
        _C._dispatch_tls_set_dispatch_key_included(_KEY, True)
    _C.set_autocast_enabled(STATE, enabled)
