"""Small shaders as a user would write them."""

import itertools

import torch

import torch_vkops

_serial = itertools.count()


def glsl(body="y.at[i] = x.at[i] * by;", pushed="In x; Out y; float by;", element="float", head="", threads=64):
    """Line 11 is the body."""
    return f"""#version 460
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
{head}
layout(local_size_x = {threads}) in;
layout(buffer_reference) readonly buffer In {{ {element} at[]; }};
layout(buffer_reference) writeonly buffer Out {{ {element} at[]; }};
layout(push_constant) uniform Arguments {{ {pushed} uint count; }};
void main() {{
  uint i = (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) * gl_WorkGroupSize.x + gl_LocalInvocationID.x;
  if (i < count) {{ {body} }}
}}
"""


def fresh_name():
    return f"own::operator_{next(_serial)}"


def define(shader=None, signature="(Tensor x, float by=2.0) -> Tensor", name=None, **functions):
    """By default, `x * by`."""
    functions = {"shape": lambda x, *_: torch.empty_like(x), "reference": lambda x, by: x * by} | functions
    return torch_vkops.define_operator((name or fresh_name()) + signature, shader or glsl(), **functions)
