import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from purerl.nets.lstm import LSTM, Unroll, step


def arguments(*leading):
    torch.manual_seed(0)
    drive, weight, memory = (
        torch.randn(*leading, *shape).double() for shape in [(9, 4, 12), (3, 12), (4, 6)]
    )
    keep, advance = (torch.rand(2, *leading, 9, 4, 1) < 0.85).double()
    return drive, weight, memory, keep, advance


def looped(drive, weight, memory, keep, advance):
    memories = []
    for t in range(len(drive)):
        memory = torch.where(advance[t] > 0, step(drive[t], weight, memory * keep[t]), memory)
        memories.append(memory)
    return torch.stack(memories)


def gradients_of(unroll):
    return torch.func.grad_and_value(lambda *given: unroll(*given).sin().sum(), argnums=(0, 1, 2))


def test_the_written_out_backward_equals_autograd():
    assert_close(gradients_of(Unroll.apply)(*arguments()), gradients_of(looped)(*arguments()))


def test_it_does_so_under_vmap_too():
    assert_close(
        *(torch.vmap(gradients_of(each))(*arguments(2)) for each in (Unroll.apply, looped))
    )


def test_a_step_equals_torchs_cell():
    ours, theirs = LSTM(2, 3), torch.nn.LSTMCell(2, 3)
    order = torch.arange(12).reshape(4, 3)[[0, 1, 3, 2]].ravel()
    weights = {
        "weight_ih": ours.from_input.weight,
        "weight_hh": ours.from_hidden.T,
        "bias_ih": ours.from_input.bias,
    }
    theirs.load_state_dict(
        {name: weight[order] for name, weight in weights.items()} | {"bias_hh": torch.zeros(12)}
    )
    inputs, memory = torch.randn(5, 2), torch.randn(5, 6)
    assert_close(ours(inputs, memory, None), torch.cat(theirs(inputs, memory.chunk(2, -1)), -1))
    assert ours.from_input.bias.tolist() == [0] * 3 + [1] * 3 + [0] * 6


def test_a_gradient_of_the_gradient_equals_autograd_also_under_vmap():
    def second(unroll):
        def norm(*given):
            return sum(each.square().sum() for each in gradients_of(unroll)(*given)[0])

        return torch.vmap(torch.func.grad(norm, argnums=(0, 1, 2)))(*arguments(2))

    assert_close(second(Unroll.apply), second(looped))


def test_the_graph_of_an_ordinary_gradient_does_not_grow_with_time():
    drive, weight, memory, keep, advance = arguments()
    trace = make_fx(lambda *given: gradients_of(Unroll.apply)(*given), tracing_mode="fake")
    short, long = (trace(drive[:t], weight, memory, keep[:t], advance[:t]) for t in (3, 9))
    assert len(short.graph.nodes) == len(long.graph.nodes)
