"""Defines SwiGLU as a custom operator, from a shader, a shape function and a CPU reference. It needs glslc."""

import torch

import torch_vkops

swiglu = torch_vkops.define_operator(
    "example::swiglu(Tensor x, float beta=1.0) -> Tensor",
    """#version 460
    #extension GL_EXT_buffer_reference : require
    layout(local_size_x = 128) in;
    layout(buffer_reference) readonly buffer Input { float at[]; };
    layout(buffer_reference) writeonly buffer Output { float at[]; };
    layout(push_constant) uniform Arguments { Input x; Output y; float beta; uint width; uint count; };

    void main() {
      uint i = (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) * 128 + gl_LocalInvocationID.x;
      if (i >= count) return;
      uint first = i + i / width * width;
      float gate = x.at[first];
      y.at[i] = gate / (1 + exp(-beta * gate)) * x.at[first + width];
    }""",
    shape=lambda x, beta: torch.empty_like(x.unflatten(-1, (2, -1))[..., 0, :]),
    reference=lambda x, beta: (halves := x.chunk(2, -1))[0] * (beta * halves[0]).sigmoid() * halves[1],
    parameters=lambda x, beta: {"width": x.size(-1) // 2},
)

x, weight = torch.randn(32, 64), torch.randn(64, 256) / 8
expected = swiglu(x @ weight)  # CPU tensors run the reference
with torch.no_grad(), torch_vkops.profile() as profile:
    torch.testing.assert_close(swiglu((x @ weight).to(torch_vkops.device())).cpu(), expected)
    compiled = torch.compile(lambda x: torch.ops.example.swiglu(x @ weight), backend="vkops")
    torch.testing.assert_close(compiled(x), expected, rtol=1e-4, atol=1e-4)
print(profile.table())
