"""Training steps in many styles. Each builds its objects, and returns them with `step(update)`."""

import copy
import dataclasses
import math
import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

STYLES = {}


def style(function):
    STYLES[function.__name__] = function
    return function


def network(norm=True):
    middle = [nn.BatchNorm1d(12), nn.Dropout(0.2)] if norm else []
    return nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, 3))


def batch(update, rows=8):
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(update))
    return x, x[:, :3].argmax(1)


def parts(model=None, kind=torch.optim.AdamW, lr=0.02):
    model = model or network()
    return model, kind(model.parameters(), lr=lr)


def loss_of(model, update):
    x, y = batch(update)
    return F.cross_entropy(model(x), y)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@style
def accumulated():
    model, optimizer = parts()
    total = torch.zeros(())

    def step(update):
        nonlocal total
        optimizer.param_groups[0]["lr"] = 0.02 * math.cos(update / 30)
        for part in range(3):
            x, y = batch(3 * update + part)
            share = random.random()
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(share * x + (1 - share) * x.flip(0))
            loss = F.cross_entropy(logits.float(), y) / 3
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        print(f"{total.item():.3f}", float(loss.detach()))

    return [model], optimizer, step


@style
def scaled():
    model, optimizer = parts()
    scaler = torch.amp.GradScaler(
        "cpu", init_scale=2.0**8, growth_interval=3, growth_factor=32, backoff_factor=2**-10
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=100)

    def step(update):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, update)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()

    return [model], optimizer, step


@style
def two_optimizers():
    model = network()
    first = torch.optim.Adam(model[0].parameters(), lr=0.02)
    second = torch.optim.SGD(model[1:].parameters(), lr=0.1, momentum=0.9)

    def step(update):
        model.zero_grad()
        loss_of(model, update).backward()
        first.step()
        second.step()

    return [model], first, step


@style
def gan_with_a_gradient_penalty():
    (maker, making), (critic, judging) = parts(nn.Linear(4, 6)), parts(network(norm=False))

    def step(update):
        real, fake = batch(update)[0], maker(torch.randn(8, 4))
        mixed = (real + fake.detach()).div(2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        gap = critic(fake.detach()).mean() - critic(real).mean()
        descend(judging, gap + (slope.norm(dim=1) - 1).square().mean())
        critic.requires_grad_(False)
        descend(making, -critic(fake).mean())
        critic.requires_grad_(True)

    return [maker, critic], judging, step


@style
def mean_teacher():
    model, optimizer = parts()
    teacher = copy.deepcopy(model).requires_grad_(False).eval()

    def step(update):
        x, y = batch(update)
        with torch.no_grad():
            target = teacher(x).softmax(1)
        logits = model(x)
        weight = min(1.0, update / 20)
        descend(optimizer, F.cross_entropy(logits, y) + weight * F.cross_entropy(logits, target))
        decay = 1 - 1 / (update + 1)
        for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
            slow.data.mul_(decay).add_(fast.data, alpha=1 - decay)

    return [model, teacher], optimizer, step


@style
def averages():
    model, optimizer = parts()
    swa = torch.optim.swa_utils.AveragedModel(model)
    shadow = {name: p.detach().clone() for name, p in model.named_parameters()}

    def step(update):
        descend(optimizer, loss_of(model, update))
        if update % 2:
            swa.update_parameters(model)
        for name, parameter in model.named_parameters():
            shadow[name] = 0.9 * shadow[name] + 0.1 * parameter.detach()

    return [model, swa, SimpleNamespace(state_dict=lambda: shadow)], optimizer, step


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


reverse = Reversed.apply


@style
def custom_function_and_checkpoints():
    model, optimizer = parts()

    front, back = model[:3], model[3:]

    def step(update):
        x, y = batch(update)
        hidden = checkpoint(front, x, use_reentrant=False)
        logits = checkpoint(back, reverse(hidden, 0.5), use_reentrant=True)
        descend(optimizer, F.cross_entropy(logits, y))

    return [model], optimizer, step


@dataclasses.dataclass(frozen=True, slots=True)
class Output:
    scores: torch.Tensor
    belief: torch.distributions.Normal


class Stashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.temperature = network(), 1.0

    def forward(self, inputs):
        scores = self.net(inputs.x) / self.temperature
        self.balance = scores.mean(0).square().sum()
        return Output(scores, torch.distributions.Normal(scores, 1.0))


@style
def objects_in_and_out():
    model, optimizer = parts(Stashing())

    def step(update):
        x, y = batch(update)
        model.temperature = 1 + update / 10
        output = model(SimpleNamespace(x=x))
        noise = output.belief.rsample().square().mean()
        descend(optimizer, F.cross_entropy(output.scores, y) + 0.1 * noise + model.balance)

    return [model], optimizer, step


@style
def line_search():
    model = network(norm=False)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3, history_size=4)

    def step(update):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, update)
            loss.backward()
            return loss

        optimizer.step(closure)

    return [model], optimizer, step


@style
def sharpness_aware():
    model, optimizer = parts()

    def step(update):
        loss_of(model, update).backward()
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
            moves = [0.05 * p.grad / norm for p in model.parameters()]
            torch._foreach_add_(list(model.parameters()), moves)
        optimizer.zero_grad()
        loss_of(model, update).backward()
        for parameter, move in zip(model.parameters(), moves, strict=True):
            parameter.data -= move
        optimizer.step()
        optimizer.zero_grad()

    return [model], optimizer, step


@style
def adversarial():
    model, optimizer = parts()

    def step(update):
        x, y = batch(update)
        x.requires_grad = True
        F.cross_entropy(model(x), y).backward()
        descend(optimizer, F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y))

    return [model], optimizer, step


@style
def no_module():
    weights = {"w": torch.randn(6, 3).requires_grad_(), "b": torch.zeros(3, requires_grad=True)}
    optimizer = torch.optim.Adam(weights.values(), lr=0.05)

    def step(update):
        x, y = batch(update)
        descend(optimizer, F.cross_entropy(x @ weights["w"] + weights["b"], y))

    return [SimpleNamespace(state_dict=lambda: weights)], optimizer, step


@style
def evaluates_before_it_clears():
    model, optimizer = parts()

    def step(update):
        model.train()
        descend(optimizer, loss_of(model, update))
        if update % 2:
            model.eval()
            with torch.no_grad():
                print(sum(loss_of(model, 1000 + index).item() for index in range(3)))

    return [model], optimizer, step


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.hidden = nn.GRUCell(6, 5), nn.Linear(5, 3), torch.zeros(8, 5)

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.head(self.hidden)


@style
def state_in_an_attribute():
    model, optimizer = parts(Recurrent())

    def step(update):
        descend(optimizer, loss_of(model, update))
        model.hidden = model.hidden.detach()

    return [model], optimizer, step


class LossOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y)


@style
def compiled_and_returns_its_loss():
    model, optimizer = parts(LossOnly())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    return [model], optimizer, lambda update: descend(optimizer, compiled(*batch(update)))


@style
def diffusion():
    encoder, (model, optimizer) = nn.Linear(6, 6).requires_grad_(False), parts(nn.Linear(7, 6))
    levels, generator = torch.linspace(0.99, 0.01, 50), torch.Generator().manual_seed(3)

    def step(update):
        latents = encoder(batch(update)[0])
        noise, time = torch.randn_like(latents), torch.randint(50, (8, 1), generator=generator)
        noisy = levels[time].sqrt() * latents + (1 - levels[time]).sqrt() * noise
        descend(optimizer, F.mse_loss(model(torch.cat([noisy, time / 50], 1)), noise))

    return [model], optimizer, step


def started(name):
    torch.manual_seed(0)
    random.seed(0)
    return STYLES[name]()


def values(holders):
    return [value.detach().clone() for each in holders for value in each.state_dict().values()]
