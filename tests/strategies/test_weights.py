import pytest
import torch
from torch import nn

from lightning_kan._distributed.exchange.vectors import ModuleVector, read_state, write_state


def awkward(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last), nn.BatchNorm2d(3))
    module.odd = nn.Parameter(torch.randn(3).bfloat16())
    module.wave = nn.Parameter(torch.randn(2, dtype=torch.complex128))
    module.tied = module[0].weight
    module.register_buffer("mask", torch.tensor([0, -torch.inf]))
    module.register_buffer("flags", torch.rand(5) < 0.5)
    module.register_buffer("empty", torch.empty(0, 2))
    module[1].num_batches_tracked += seed
    return module


def test_the_exact_state_of_an_awkward_module_is_copied():
    source, target = awkward(1), awkward(2)
    write_state(target, read_state(source))
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_the_vector_holds_each_averageable_value_once_and_exactly():
    source, target = awkward(1), awkward(2)
    values = ModuleVector(source).read()
    assert len(values) == 36 + 3 + 4 * 3 + 3 + 2 * 2
    ModuleVector(target).write(values)
    torch.testing.assert_close(list(target.parameters()), list(source.parameters()), rtol=0, atol=0)


def test_a_move_keeps_a_parameters_new_steps_and_a_variance_positive():
    norm = nn.BatchNorm1d(1)
    vector = ModuleVector(norm)
    sent = vector.read()
    norm.weight.data += 0.25
    norm.running_var.fill_(0.5)
    vector.move(sent, sent / 4, blend=1.0)
    assert (norm.weight.item(), norm.running_var.item()) == (0.5, 0.25)


def test_a_module_of_another_shape_or_of_none_yet_is_refused():
    with pytest.raises(ValueError, match="same module"):
        write_state(nn.Linear(2, 1), read_state(nn.Linear(3, 1)))
    with pytest.raises(ValueError, match="'weight' has no shape yet"):
        read_state(nn.LazyLinear(1))
