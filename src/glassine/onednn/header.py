"""What we use of dnnl.h, under its names less the prefix. A test compares all of it with the installed headers."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from typing import Any

MAX_NDIMS = 12

ARGUMENTS = {"src": 1, "src_1": 2, "dst": 17, "weights": 33, "bias": 41, "scratchpad": 80}
"""The DNNL_ARG_ macros."""

ENUMS = {
    "out_of_memory": 1,
    "invalid_arguments": 2,
    "unimplemented": 3,
    "runtime_error": 5,
    "cpu": 1,
    "stream_in_order": 1,
    "bf16": 2,
    "f32": 3,
    "format_tag_any": 1,
    "forward_inference": 96,
    "scratchpad_mode_user": 1,
    "query_impl_info_str": 8,
    "query_exec_arg_md": 255,
    "convolution_direct": 0x1,
    "deconvolution_direct": 0xA,
    "eltwise_relu": 0x20,
    "eltwise_tanh": 0x21,
    "eltwise_elu": 0x22,
    "eltwise_linear": 0x26,
    "eltwise_logistic": 0x29,
    "eltwise_gelu_tanh": 0x2B,
    "binary_add": 0x1FFF0,
    "binary_mul": 0x1FFF1,
    "softmax_accurate": 0x30000,
}

Dims = c_int64 * MAX_NDIMS


class Version(Structure):
    """dnnl_version_t"""

    _fields_ = (
        ("major", c_int),
        ("minor", c_int),
        ("patch", c_int),
        ("hash", c_char_p),
        ("cpu_runtime", c_uint),
        ("gpu_runtime", c_uint),
    )


class Argument(Structure):
    """dnnl_exec_arg_t"""

    _fields_ = (("arg", c_int), ("memory", c_void_p))


_p, _enum = c_void_p, c_int

CHECKED: dict[str, tuple[Any, ...]] = {
    "engine_create": (_p, _enum, c_size_t),
    "engine_destroy": (_p,),
    "stream_create": (_p, _p, c_uint),
    "stream_wait": (_p,),
    "stream_destroy": (_p,),
    "memory_desc_create_with_strides": (_p, c_int, _p, _enum, _p),
    "memory_desc_create_with_tag": (_p, c_int, _p, _enum, _enum),
    "memory_desc_clone": (_p, _p),
    "memory_desc_destroy": (_p,),
    "memory_create": (_p, _p, _p, _p),
    "memory_destroy": (_p,),
    "post_ops_create": (_p,),
    "post_ops_append_eltwise": (_p, _enum, c_float, c_float),
    "post_ops_append_binary": (_p, _enum, _p),
    "post_ops_destroy": (_p,),
    "primitive_attr_create": (_p,),
    "primitive_attr_set_scratchpad_mode": (_p, _enum),
    "primitive_attr_set_post_ops": (_p, _p),
    "primitive_attr_destroy": (_p,),
    "convolution_forward_primitive_desc_create": (_p, _p, _enum, _enum, *[_p] * 9),
    "deconvolution_forward_primitive_desc_create": (_p, _p, _enum, _enum, *[_p] * 9),
    "matmul_primitive_desc_create": (_p,) * 7,
    "softmax_forward_primitive_desc_create": (_p, _p, _enum, _enum, _p, _p, c_int, _p),
    "eltwise_forward_primitive_desc_create": (_p, _p, _enum, _enum, _p, _p, c_float, c_float, _p),
    "binary_primitive_desc_create": (_p, _p, _enum, _p, _p, _p, _p),
    "reorder_primitive_desc_create": (_p,) * 6,
    "primitive_desc_query": (_p, _enum, c_int, _p),
    "primitive_desc_destroy": (_p,),
    "primitive_create": (_p, _p),
    "primitive_execute": (_p, _p, c_int, _p),
    "primitive_destroy": (_p,),
    "set_primitive_cache_capacity": (c_int,),
}
"""The parameters of each function that returns a status."""

UNCHECKED: dict[str, tuple[Any, ...]] = {
    "version": (POINTER(Version),),
    "memory_desc_equal": (c_int, _p, _p),
    "memory_desc_get_size": (c_size_t, _p),
    "primitive_desc_query_md": (_p, _p, _enum, c_int),
}
"""The result, then the parameters, of each other function."""
