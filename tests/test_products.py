import pytest
import torch
from torch import nn

from fp8spec.utils.products import FastLinears, linear


@pytest.mark.parametrize("shape", [(96,), (1, 96), (37, 96), (2, 5, 96), (0, 96)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_has_the_precision_of_float32(shape, transposed):
    torch.manual_seed(0)
    x, bias = torch.randn(shape), torch.randn(50)
    weight = torch.randn(96, 70).T[:50] if transposed else torch.randn(50, 128)[:, :96]
    exact = x.double() @ weight.double().T + bias
    torch.testing.assert_close(linear(x, weight, bias).double(), exact, rtol=0, atol=3e-5)


def test_a_product_over_no_inputs_is_zero():
    assert torch.equal(linear(torch.ones(3, 0), torch.ones(4, 0)), torch.zeros(3, 4))


def test_a_layer_goes_to_onednn_unless_it_needs_a_gradient():
    layer, x = nn.Linear(8, 4), torch.ones(3, 8)
    with torch.profiler.profile() as profile, torch.no_grad(), FastLinears():
        layer(x)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
    with FastLinears():
        layer(x).sum().backward()
    assert torch.equal(layer.weight.grad, torch.full((4, 8), 3.0))


def test_a_bias_may_be_every_other_value_of_a_tensor():
    x, weight, bias = torch.randn(3, 16), torch.randn(8, 16), torch.randn(16)[::2]
    with FastLinears():
        found = torch.nn.functional.linear(x, weight, bias)
    torch.testing.assert_close(found, x @ weight.T + bias)
