import pytest
import torch

from purerl.compiler import Kernel, compile_kernels, products
from purerl.compiler.loops import assign


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    before = torch.backends.mkldnn.matmul.fp32_precision
    yield
    torch.backends.mkldnn.matmul.fp32_precision = before
    products.onednn_keeps_float32.cache_clear()


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("mode", ["tape", pytest.param("compiled", marks=pytest.mark.slow)])
def test_large_products_keep_the_digits_of_float32(mode):
    def multiply(x, weight):
        return x @ weight.mT, x.mT @ weight, torch.addmm(x[0, 0], x[1], weight[1])

    x, weight = random((2, 256, 256), (2, 256, 256))
    results = tuple(map(torch.zeros_like, multiply(x, weight)))
    kernel = Kernel("large", lambda x, w, *out: assign(out, multiply(x, w)), [x, weight, *results])
    kernel.use_tape()
    assert mode == "tape" or compile_kernels([kernel], None, 2, lambda: None) is None
    kernel.run()
    first = [result.clone() for result in results]
    kernel.run()
    assert all(map(torch.equal, first, results))  # Else a resumed run would round differently.
    for result, exact in zip(results, multiply(x.double(), weight.double()), strict=True):
        assert (result - exact).abs().max() < 2e-4  # In bfloat16 it is about 0.15.


def test_only_large_float32_products_go_to_onednn(monkeypatch):
    monkeypatch.setattr(products, "_through_onednn", lambda product: lambda *x: product(*x))
    products.onednn_keeps_float32.cache_clear()
    large, small, row = random((256, 256), (64, 64), (1, 4_096))
    assert products.fastest(torch.mm, large, large) is not torch.mm
    for pair in [(small, small), (row, torch.zeros(4_096, 1_024)), (large.double(),) * 2]:
        assert products.fastest(torch.mm, *pair) is torch.mm


def test_a_library_that_rounds_is_not_used(monkeypatch):
    def rounding(product):
        return lambda *operands: product(*(x.bfloat16().float() for x in operands))

    monkeypatch.setattr(products, "_through_onednn", rounding)
    products.onednn_keeps_float32.cache_clear()
    assert products.fastest(torch.mm, *random((256, 256), (256, 256))) is torch.mm


@pytest.mark.parametrize("setting", ["none", "ieee"])
def test_the_users_precision_is_put_back_even_after_an_error(setting):
    torch.backends.mkldnn.matmul.fp32_precision = setting
    left, right = random((256, 256), (255, 256))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.fastest(torch.mm, left, right)(left, right)
    assert torch.backends.mkldnn.matmul.fp32_precision == setting


@pytest.mark.slow
def test_a_product_has_only_the_columns_that_are_used():
    def gradients(action, *layers):
        def value(action, layer):
            observation = torch.ones(len(action), layer.shape[1] - action.shape[1])
            return (torch.cat([observation, action], -1) @ layer.T).tanh().sum()

        return tuple(torch.vmap(torch.func.grad(value))(action, layer) for layer in layers)

    action, narrow, wide = (x / 4 for x in random((2, 64, 3), (2, 40, 20), (2, 40, 50)))
    results = torch.zeros_like(action), torch.zeros_like(action)
    kernel = Kernel(
        "columns",
        lambda a, n, w, *out: assign(out, gradients(a, n, w)),
        [action, narrow, wide, *results],
    )
    assert compile_kernels([kernel], None, 1, lambda: None) is None
    kernel.run()
    torch.testing.assert_close(results, gradients(action, narrow, wide))
    made = [step.keywords["out"].shape for step in kernel.run.args[0] if step.keywords]
    assert sorted(made) == [(2, 3, 64), (2, 3, 64), (2, 64, 40), (2, 64, 40)]
