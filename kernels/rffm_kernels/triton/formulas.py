"""Each formula once, on float32 tiles whose rows are tokens or heads. Row kernels and GEMM epilogues share them."""

import triton
import triton.language as tl


@triton.jit
def row_sums(x):
    return tl.sum(x, axis=1, keep_dims=True)


@triton.jit
def inverse_rms(squares, width, eps):
    return tl.rsqrt(squares / width + eps)


@triton.jit
def norm_gradient(scaled_dunit, x, scale, dot, width):
    """The gradient of x, where unit = x * scale. It takes dunit * scale, and each row's dunit . unit."""
    return scaled_dunit - x * (scale * scale * dot / width)


@triton.jit
def turn(a, b, cos, sin):
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def norm_rope(a, b, gain_a, gain_b, cos, sin, width, eps):
    """QK-Norm and RoPE, on the two halves of each head."""
    scale = inverse_rms(row_sums(a * a + b * b), width, eps)
    return turn(a * scale * gain_a, b * scale * gain_b, cos, sin)


@triton.jit
def norm_rope_gradients(da, db, a, b, gain_a, gain_b, cos, sin, live, width, eps):
    """The gradients of both halves, and each row's part of the gain's."""
    scale = tl.where(live, inverse_rms(row_sums(a * a + b * b), width, eps), 0.0)
    da, db = turn(da * scale, db * scale, cos, -sin)
    dgain_a, dgain_b = da * a, db * b
    dot = row_sums(dgain_a * gain_a + dgain_b * gain_b)
    da, db = norm_gradient(da * gain_a, a, scale, dot, width), norm_gradient(db * gain_b, b, scale, dot, width)
    return da, db, dgain_a, dgain_b


@triton.jit
def swiglu(gate, up):
    return gate * tl.sigmoid(gate) * up


@triton.jit
def swiglu_gradients(dout, gate, up):
    sigmoid = tl.sigmoid(gate)
    return dout * up * sigmoid * (1 + gate * (1 - sigmoid)), dout * gate * sigmoid
