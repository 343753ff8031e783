import pytest
import torch

from trainmem.state.optimizers import is_hyperparameter


class Counting(torch.optim.Optimizer):
    def __init__(self, params, decay=0.5):
        super().__init__(params, {"lr": 0.1, "decay": decay, "step": 0, "total": 0.0})


class Open(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.1, "step": 0, **options})


class Child(torch.optim.Adam):
    def __init__(self, params):
        super().__init__(params)


@pytest.mark.parametrize(
    ("make", "hyperparameters", "state"),
    [
        (torch.optim.Adam, "lr betas max_momentum name", ""),
        (Counting, "lr initial_lr decay", "step total"),
        (lambda params: Open(params, decay=0.5), "lr decay", "step total"),
        (Child, "lr betas eps", "step"),
    ],
)
def test_which_fields_of_a_group_are_hyperparameters(make, hyperparameters, state):
    optimizer = make([torch.zeros(1, requires_grad=True)])
    fields = f"{hyperparameters} {state}".split()
    assert [f for f in fields if is_hyperparameter(optimizer, f)] == hyperparameters.split()
