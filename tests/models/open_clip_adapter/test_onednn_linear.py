"""`apply_linear`, compared with a matrix product in float64."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from rpd_plugin.models.open_clip.optimized.onednn_linear import apply_linear


def apply_reference_linear(x, weight, bias, dim):
    return (x.movedim(dim, -1) @ weight.T + bias).movedim(-1, dim)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=4), st.integers(1, 20), st.data())
def test_output_and_two_derivatives_match_float64(shape, output_count, data):
    torch.manual_seed(0)
    dim = data.draw(st.sampled_from([1, -1]))
    is_frozen = data.draw(st.booleans())
    tensors = [
        torch.randn(shape),
        torch.randn(output_count, shape[dim]) / 4,
        torch.randn(output_count),
    ]

    def compute_derivatives(linear, dtype):
        x, weight, bias = (tensor.to(dtype, copy=True) for tensor in tensors)
        inputs = [tensor.requires_grad_() for tensor in ([x] if is_frozen else [x, weight])]
        output = linear(x, weight, bias, dim).tanh_()
        first_order = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        second_order = torch.autograd.grad(first_order[0].sum(), x)
        return [tensor.float() for tensor in (output, *first_order, *second_order)]

    actual = compute_derivatives(apply_linear, torch.float32)
    expected = compute_derivatives(apply_reference_linear, torch.float64)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
