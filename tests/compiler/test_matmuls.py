import pytest
import torch

from purerl.compiler import matmuls
from purerl.compiler.program import Program, compile_programs


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(matmuls, "onednn_is_faster", lambda: True)
    before = torch.backends.mkldnn.matmul.fp32_precision
    yield
    torch.backends.mkldnn.matmul.fp32_precision = before
    matmuls.onednn_keeps_float32.cache_clear()


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("mode", ["tape", pytest.param("compiled", marks=pytest.mark.slow)])
def test_large_products_keep_the_digits_of_float32(mode):
    def multiply(x, weight):
        return x @ weight.mT, x.mT @ weight, torch.addmm(x[0, 0], x[1], weight[1])

    x, weight = random((2, 256, 256), (2, 256, 256))
    large = Program(multiply, [x, weight], description="large")
    compiler = compile_programs([large], mode == "compiled", 2).compiler
    assert compiler == {"tape": "eager", "compiled": "native"}[mode] and large.schedule
    large.run()
    results = large.results
    first = [result.clone() for result in results]
    large.run()
    assert all(map(torch.equal, first, results))  # Else a resumed run would round differently.
    for result, exact in zip(results, multiply(x.double(), weight.double()), strict=True):
        assert (result - exact).abs().max() < 2e-4  # In bfloat16 it is about 0.15.


def test_only_large_float32_products_go_to_onednn(monkeypatch):
    monkeypatch.setattr(matmuls, "_through_onednn", lambda product: lambda *x: product(*x))
    matmuls.onednn_keeps_float32.cache_clear()
    large, small, row = random((256, 256), (64, 64), (1, 4_096))
    assert matmuls.fastest(torch.mm, large, large) is not torch.mm
    for pair in [(small, small), (row, torch.zeros(4_096, 1_024)), (large.double(),) * 2]:
        assert matmuls.fastest(torch.mm, *pair) is torch.mm


def test_a_library_that_rounds_is_not_used(monkeypatch):
    def rounding(product):
        return lambda *operands: product(*(x.bfloat16().float() for x in operands))

    monkeypatch.setattr(matmuls, "_through_onednn", rounding)
    matmuls.onednn_keeps_float32.cache_clear()
    assert matmuls.fastest(torch.mm, *random((256, 256), (256, 256))) is torch.mm


@pytest.mark.parametrize("setting", ["none", "ieee"])
def test_the_users_precision_is_put_back_even_after_an_error(setting):
    torch.backends.mkldnn.matmul.fp32_precision = setting
    left, right = random((256, 256), (255, 256))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmuls.fastest(torch.mm, left, right)(left, right)
    assert torch.backends.mkldnn.matmul.fp32_precision == setting


@pytest.mark.slow
def test_a_product_has_only_the_columns_that_are_used():
    def gradients(action, *layers):
        def value(action, layer):
            observation = torch.ones(len(action), layer.shape[1] - action.shape[1])
            return (torch.cat([observation, action], -1) @ layer.T).tanh().sum()

        return tuple(torch.vmap(torch.func.grad(value))(action, layer) for layer in layers)

    action, narrow, wide = (x / 4 for x in random((2, 64, 3), (2, 40, 20), (2, 40, 50)))
    columns = Program(gradients, [action, narrow, wide])
    assert compile_programs([columns], True, 1).compiler == "native"
    columns.run()
    torch.testing.assert_close(columns.results, gradients(action, narrow, wide))
    made = [step.keywords["out"].shape for step in columns.run.__self__.steps if step.keywords]
    assert sorted(made) == [(2, 3, 64), (2, 3, 64), (2, 64, 40), (2, 64, 40)]
