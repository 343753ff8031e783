"""A GAN, and a student with a teacher that follows it, each as a Learner."""

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

import trainmem as tm

torch.manual_seed(0)
x = torch.randn(600, 8)
train, probe = TensorDataset(x[:500]), TensorDataset(x[500:])

generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 8))
critic = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizers = [torch.optim.Adam(net.parameters(), 0.01, (0.5, 0.9)) for net in (generator, critic)]


def adversarial_step(generator, batch):
    real, fake = batch[0], generator(torch.randn(len(batch[0]), 4))
    critic.zero_grad()
    (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean().backward()
    optimizers[1].step()
    generator.zero_grad()
    softplus(-critic(fake)).mean().backward()
    optimizers[0].step()


gan = tm.Learner(
    generator, optimizers, step=adversarial_step, extras={"critic": critic}, outputs="values"
)
noise = [torch.randn(100, 4)]  # the probe
shares = tm.attribute(gan, tm.histories.rows(train), noise, repeats=2).summary.set_index("carrier")
assert shares.loc["other.critic", "alone"] > 0
print(shares)

student = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
teacher = AveragedModel(student, multi_avg_fn=get_ema_multi_avg_fn(0.8))


def distillation(student, batch):
    targets = (teacher(batch[0]).detach() / 0.5).softmax(-1)
    return nn.functional.cross_entropy(
        student(batch[0] + 0.1 * torch.randn_like(batch[0])), targets
    )


plain = torch.optim.SGD(student.parameters(), lr=0.5)
distilled = tm.Learner(student, plain, loss=distillation, average=teacher)
result = tm.backflow(distilled, tm.histories.rows(train), probe, repeats=8)
assert result.hidden_memory == "yes"  # plain SGD has no state, so it is the teacher
print(result)
